#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/examples.h"

// From one update's rows to the passes of each rank. None of these choices changes a result beyond rounding.
namespace finetune {

// Rows laid end to end with no padding, after the prefix that they share.
struct Pass {
  int64_t prefix = 0;
  std::vector<int64_t> lengths;  // of each row, without the prefix
  // By token.
  std::vector<int64_t> input_ids;
  std::vector<int64_t> positions;
  std::vector<int64_t> dropout_keys;
  // By label: the token that predicts it, and its id.
  std::vector<int64_t> label_tokens;
  std::vector<int64_t> labels;

  int64_t tokens() const { return std::ssize(input_ids); }
};

// The work of a row, relative to one token's way through the layers.
struct RowCost {
  double per_label = 0;
  double per_key = 0;  // for each token and each key that it attends to
};

using RowList = std::vector<int64_t>;  // indices of examples

int64_t count_labels(const Example& example);

class Packer {
 public:
  Packer() = default;
  Packer(Examples examples, bool share_prefix, RowCost cost);

  const Examples& examples() const { return examples_; }
  int64_t shared_prefix() const { return shared_; }
  double cost(int64_t row) const;

  // Gives each rank about equal cost. A rank may get nothing.
  std::vector<RowList> deal(std::span<const int64_t> rows, int ranks) const;
  // Cuts into even passes within the budget: as few as fit, but `least` if there are that many rows.
  std::vector<RowList> cut(std::span<const int64_t> rows, int64_t budget, int64_t least = 1) const;
  Pass pack(std::span<const int64_t> rows) const;

 private:
  int64_t own_tokens(int64_t row) const { return std::ssize(examples_[row].input_ids) - shared_; }

  Examples examples_;
  RowCost cost_;
  int64_t common_ = 0;  // tokens that all rows start with
  int64_t shared_ = 0;  // those, if they are computed once a pass; else 0
};

}  // namespace finetune
