#pragma once

#include <algorithm>
#include <functional>

#include "data/examples.h"

namespace finetune {

// The tokens from `begin` to `end`, which are the same in all of `rows` and are computed once.
struct PrefixNode {
  int64_t parent;  // an earlier node, which ends at `begin`; or -1
  int64_t begin;
  int64_t end;
  RowList rows;

  int64_t tokens() const { return end - begin; }
};

// The prefixes that a dataset's rows share. In sorted order, rows with a common prefix are adjacent, so the lengths
// that neighbours share describe the whole trie.
class Prefixes {
 public:
  using Limit = std::function<int64_t(const Example&)>;  // how many of a row's first tokens may be shared

  Prefixes() = default;
  Prefixes(Examples examples, const Limit& limit, int64_t shortest_node = 1);

  const Examples& examples() const { return examples_; }
  RowList sorted(std::span<const int64_t> rows) const;
  // How many tokens two rows may share; and the most that any two rows may.
  int64_t shared(int64_t a, int64_t b) const { return in_common(a, b, std::min(limits_[a], limits_[b])); }
  int64_t longest() const { return longest_; }

  // The trie of these rows, breadth first, so that a node's children are adjacent. A node that would cost more to share
  // than it saves, or is too short, is left out, and its tokens go to each of its children.
  std::vector<PrefixNode> tree(std::span<const int64_t> rows) const;

  // Cuts sorted rows into runs that have a long prefix in common, beyond the prefix of all the rows. Ignores `Limit`.
  std::vector<RowList> groups(std::span<const int64_t> rows) const;
  // An epoch's order under trainer.group_by_prefix: a group's rows are adjacent, up to one step's worth at a time.
  RowList grouped_order(std::span<const int64_t> all, int64_t step_rows, std::optional<int64_t> seed) const;

 private:
  int64_t length(int64_t row) const { return std::ssize(examples_[row].input_ids); }
  int64_t in_common(int64_t a, int64_t b, int64_t limit = INT64_MAX) const;

  Examples examples_;
  int64_t common_ = 0;  // tokens that all rows start with, which comparisons skip
  std::vector<int64_t> limits_;
  std::vector<int64_t> places_;  // of each row, in sorted order
  int64_t longest_ = 0;
  int64_t shortest_node_ = 1;
};

}  // namespace finetune
