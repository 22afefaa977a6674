#pragma once

#include <array>

#include "data/picture_tokens.h"
#include "data/prefixes.h"

// From one step's rows to each rank's micro-batches. None of these choices changes a result beyond rounding.
namespace finetune {

// A micro-batch: the nodes of a prefix tree, laid end to end with no padding. A row that shares nothing is one node.
struct MicroBatch {
  // By node.
  std::vector<int64_t> lengths;
  std::vector<int64_t> parents;  // as in PrefixNode; empty if no node has one
  // By token.
  std::vector<int64_t> input_ids;
  std::vector<int64_t> positions;
  std::vector<int64_t> dropout_keys;
  // By label. Each label is a different token, so there are fewer labels than tokens.
  std::vector<int64_t> label_tokens;  // the token that predicts it; a node's last predicts each child's first
  std::vector<int64_t> labels;
  std::vector<int64_t> label_counts;  // how many examples have the label; empty if always one
  // By example. Scoring by example needs a micro-batch in which no example is repeated.
  RowList examples;
  std::vector<std::vector<int64_t>> labels_of;  // the example's labels in order, as indices into `labels`
  std::vector<int64_t> token_counts;            // by token: how many examples have it; empty if always one
  std::vector<int64_t> cache_slots;             // by node, in generation

  std::vector<ViewTokens> views;  // of pictures, whose input_ids are 0. A view lies within one node
  // By token, unless no row has a picture: M-RoPE's three positions, less the token's own.
  std::vector<std::array<int64_t, 3>> position_shifts;

  // Adds a row's tokens from `begin` to `end`: their ids, positions and pictures.
  void add_tokens(std::span<const int32_t> row, int64_t begin, int64_t end);

  int64_t tokens() const { return std::ssize(input_ids); }
};

// Costs, in units of one token's work in the layers.
struct RowCost {
  double per_label = 0;
  double per_key = 0;          // for each token and each key that it attends to
  double per_micro_batch = 1;  // for each micro-batch, whatever its size
};

struct Sharing {
  int64_t longest_row = INT64_MAX;  // longer rows share no prefix
  // A token's dropout key is usually a hash of its row so far, which is the same whether or not the token is shared.
  // With this flag, the key is the row's index and the position, and only the prefix common to all rows can be shared.
  bool keys_by_row = false;
  int64_t shortest_prefix = 1;  // the fewest tokens in a shared node
};

// What the model gives for an example: a value for each label, or one for the last token, as a reward model does.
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
  // The size of a micro-batch of these examples.
  int64_t tokens(std::span<const int64_t> examples) const;
  double cost(std::span<const int64_t> rows) const;
  // Whether the row is a pair that does not fit a micro-batch of `budget` tokens.
  bool splits(int64_t row, int64_t budget) const {
    return examples().is_pair(row) && tokens(std::array{row, row + 1}) > budget;
  }

  // Assigns rows to ranks so that the slowest rank's cost is as low as possible. A rank may get no rows.
  std::vector<RowList> deal(std::span<const int64_t> rows, int ranks) const;
  // Cuts the rows into micro-batches of similar size, each a list of examples within `budget` tokens. There are at
  // least `least`, given that many rows, and more if the rows need them to fit or to keep shared prefixes together. A
  // pair stays in one micro-batch unless it `splits`.
  std::vector<RowList> cut(std::span<const int64_t> rows, int64_t budget, int64_t least = 1) const;
  MicroBatch pack(std::span<const int64_t> members) const;

 private:
  using Weigh = std::function<double(int64_t row, int64_t begin)>;  // the cost of the row's tokens from `begin` on

  double cost_of_tokens(int64_t begin, int64_t end) const;
  std::vector<std::vector<RowList>> partitions(std::span<const int64_t> rows, int64_t bins, const Weigh& weigh) const;
  double cost_of(const std::vector<RowList>& batches, int64_t budget) const;
  int64_t dropout_key(int64_t row, int64_t position, int64_t previous) const;

  Sharing sharing_;
  RowCost cost_;
  Readout readout_ = Readout::Labels;
  int64_t common_ = 0;  // with keys by row: the tokens that all rows start with, which are keyed by position alone
  Prefixes prefixes_;
};

}  // namespace finetune
