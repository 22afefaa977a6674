#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "data/prefixes.h"

// From one update's rows to the passes of each rank. None of these choices changes a result beyond rounding.
namespace finetune {

// The nodes of a prefix tree, laid end to end with no padding. A row that shares nothing is one node.
struct Pass {
  // By node.
  std::vector<int64_t> lengths;
  std::vector<int64_t> parents;  // as in PrefixNode; empty if no node has one
  // By token.
  std::vector<int64_t> input_ids;
  std::vector<int64_t> positions;
  std::vector<int64_t> dropout_keys;
  // By label. Each belongs to a token of its own, so there are fewer labels than tokens.
  std::vector<int64_t> label_tokens;  // that predicts it: a node's last token predicts each child's first
  std::vector<int64_t> labels;
  std::vector<int64_t> label_counts;  // the rows that learn it; empty if that is always one
  // By example. Only a pass in which none is repeated can be scored by these.
  RowList examples;
  std::vector<std::vector<int64_t>> labels_of;  // its labels in order, as indices of the pass's

  int64_t tokens() const { return std::ssize(input_ids); }
};

// Work, relative to one token's way through the layers.
struct RowCost {
  double per_label = 0;
  double per_key = 0;   // for each token and each key that it attends to
  double per_pass = 1;  // whatever its size
};

struct Sharing {
  int64_t longest_row = INT64_MAX;  // that may share a prefix
  // A token's dropout key is usually a hash of its row so far, which is the same whether or not it is shared. With
  // this, it is its row's index and its position, and only the prefix common to all rows can be shared.
  bool keys_by_row = false;
};

// What a pass gives for an example: a value for each of its labels, or one for its last token, as a reward model does.
enum class Readout { Labels, LastToken };

class Packer {
 public:
  Packer() = default;
  Packer(const Examples& examples, Sharing sharing, RowCost cost, Readout readout = Readout::Labels);

  const Examples& examples() const { return prefixes_.examples(); }
  const Prefixes& prefixes() const { return prefixes_; }
  // The same packer, for other examples.
  Packer with(const Examples& examples) const { return {examples, sharing_, cost_, readout_}; }
  int64_t count_values(int64_t example) const {
    return readout_ == Readout::Labels ? count_labels(examples()[example]) : 1;
  }
  // Of these in one pass.
  int64_t tokens(std::span<const int64_t> examples) const;
  double cost(std::span<const int64_t> rows) const;
  // Whether the row is a pair that a pass of that size cannot hold.
  bool splits(int64_t row, int64_t budget) const {
    return examples().is_pair(row) && tokens(std::array{row, row + 1}) > budget;
  }

  // Makes the slowest rank's cost as low as it can. A rank may get nothing.
  std::vector<RowList> deal(std::span<const int64_t> rows, int ranks) const;
  // Cuts into even passes within the budget: `least` if there are that many rows, and more as needed to fit them, or to
  // keep together those that share. Each is a list of examples, and a pair stays in one unless it `splits`.
  std::vector<RowList> cut(std::span<const int64_t> rows, int64_t budget, int64_t least = 1) const;
  Pass pack(std::span<const int64_t> members) const;

 private:
  using Weigh = std::function<double(int64_t row, int64_t begin)>;  // the row's tokens from that position on

  double cost_of_tokens(int64_t begin, int64_t end) const;
  std::vector<std::vector<RowList>> partitions(std::span<const int64_t> rows, int64_t bins, const Weigh& weigh) const;
  double cost_of(const std::vector<RowList>& passes, int64_t budget) const;
  int64_t dropout_key(int64_t row, int64_t position, int64_t previous) const;

  Sharing sharing_;
  RowCost cost_;
  Readout readout_ = Readout::Labels;
  int64_t common_ = 0;  // with keys by row: the tokens that all rows start with, which are keyed by position alone
  Prefixes prefixes_;
};

}  // namespace finetune
