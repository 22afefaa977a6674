#include "data/prefixes.h"

#include <cstring>

#include "data/order.h"
#include "data/picture_tokens.h"

namespace finetune {
namespace {

// What sharing a node costs, in tokens' worth of work. These are estimates from the bytes that a GPU moves.
constexpr double kCostPerKey = 0.01;    // its children get a copy of its keys and its ancestors'
constexpr double kCostPerQuery = 0.04;  // a root's children attend in two calls, where they would have needed one

// A long prefix has at least this many tokens, and this share of the shorter row.
constexpr int64_t kLongPrefixTokens = 8;
constexpr double kLongPrefixShare = 0.25;

// Calls `joins(i)` to ask whether rows i - 1 and i stay together.
template <typename Joins>
std::vector<RowList> cut_into_runs(std::span<const int64_t> rows, Joins joins) {
  std::vector<RowList> runs;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i == 0 || !joins(i)) runs.emplace_back();
    runs.back().push_back(rows[i]);
  }
  return runs;
}

// Shuffles the subgroups of a group that is larger than a step.
RowList shuffled_within(const Prefixes& prefixes, const RowList& group, int64_t step_rows, RandomState& random) {
  if (std::ssize(group) <= step_rows) return group;
  const std::vector<RowList> inner = prefixes.groups(group);
  RowList rows;
  for (const int64_t index : random.permutation(std::ssize(inner)))
    extend(rows, shuffled_within(prefixes, inner[index], step_rows, random));
  return rows;
}

// The trie of sorted rows, built from how many tokens each row shares with the row before. It compares no tokens: a
// conversation lies below one node for each turn, and comparing it at every node would take far more than linear time.
struct Trie {
  // A node, whose rows are those from `first` up to `last`.
  struct Branch {
    size_t first;
    size_t last;
    int64_t begin;
    int64_t end;

    int64_t tokens() const { return end - begin; }
  };

  std::vector<int64_t> lengths;  // by row
  std::vector<int64_t> shared;   // by row: the tokens in common with the row before
  int64_t shortest_node;         // that is shared

  // Longest first, so that attention can batch nodes of similar lengths.
  std::vector<Branch> children(const Branch& parent) const {
    std::vector<Branch> nodes;
    for (std::vector<Branch> pending = branches_of(parent); !pending.empty();) {
      Branch node = pending.back();
      pending.pop_back();
      node.begin = parent.end;
      const std::vector<Branch> branches = branches_of(node);
      if (branches.size() > 1 && (node.tokens() < shortest_node || !is_worth_sharing(node, branches))) {
        extend(pending, branches);
      } else if (node.tokens() > 0) {  // else it is a row that ends with its parent
        nodes.push_back(node);
      }
    }
    std::ranges::stable_sort(nodes, std::greater<>(), &Branch::tokens);
    return nodes;
  }

  std::vector<Branch> branches_of(const Branch& node) const {
    std::vector<Branch> branches;
    for (size_t first = node.first, last = first; first < node.last; first = last) {
      int64_t end = lengths[first];
      for (last = first + 1; last < node.last && shared[last] > node.end; ++last) end = std::min(end, shared[last]);
      branches.push_back({first, last, node.end, end});
    }
    return branches;
  }

  static bool is_worth_sharing(const Branch& node, const std::vector<Branch>& branches) {
    double cost = kCostPerKey * static_cast<double>(node.end);
    for (const Branch& branch : branches) {
      if (node.begin == 0) cost += kCostPerQuery * static_cast<double>(branch.tokens());
    }
    return static_cast<double>(node.tokens() * (std::ssize(branches) - 1)) > cost;
  }
};

}  // namespace

Prefixes::Prefixes(Examples examples, const Limit& limit, int64_t shortest_node)
    : examples_(std::move(examples)), places_(examples_.size()), shortest_node_(shortest_node) {
  int64_t common = examples_.size() > 0 ? length(0) : 0;
  for (int64_t row = 0; row < examples_.size(); ++row) {
    limits_.push_back(limit(examples_[row]));
    common = std::min(common, in_common(0, row));
  }
  common_ = common;

  RowList order = ascending(examples_.size());
  const auto bytes = [&](int64_t row) { return bytes_of(examples_[row].input_ids.subspan(common_)); };
  std::ranges::stable_sort(order, {}, bytes);
  for (int64_t place = 0; place < std::ssize(order); ++place) {
    places_[order[place]] = place;
    if (place > 0) longest_ = std::max(longest_, shared(order[place - 1], order[place]));
  }
}

int64_t Prefixes::in_common(int64_t a, int64_t b, int64_t limit) const {
  constexpr int64_t kStride = 64;  // memcmp is many times as fast as a loop
  const auto first = examples_[a].input_ids;
  const auto second = examples_[b].input_ids;
  const int64_t most = std::min({std::ssize(first), std::ssize(second), limit});
  int64_t count = std::min(common_, limit);
  while (count + kStride <= most && std::memcmp(&first[count], &second[count], kStride * sizeof(int32_t)) == 0)
    count += kStride;
  while (count < most && first[count] == second[count]) ++count;
  return without_cut_view(first, count);
}

RowList Prefixes::sorted(std::span<const int64_t> rows) const {
  RowList result(rows.begin(), rows.end());
  std::ranges::sort(result, {}, [&](int64_t row) { return places_[row]; });
  return result;
}

std::vector<PrefixNode> Prefixes::tree(std::span<const int64_t> rows) const {
  const RowList order = sorted(rows);
  Trie trie{transformed(order, [&](int64_t row) { return length(row); }), {0}, shortest_node_};
  for (size_t i = 1; i < order.size(); ++i) trie.shared.push_back(shared(order[i - 1], order[i]));
  std::vector<PrefixNode> nodes;
  std::vector<Trie::Branch> branches = {{0, order.size(), 0, 0}};  // of all rows, and then of each node
  for (int64_t parent = -1; parent < std::ssize(nodes); ++parent) {
    for (const Trie::Branch& child : trie.children(branches[parent + 1])) {
      nodes.push_back({parent, child.begin, child.end, RowList(order.data() + child.first, order.data() + child.last)});
      branches.push_back(child);
    }
  }
  return nodes;
}

std::vector<RowList> Prefixes::groups(std::span<const int64_t> rows) const {
  const int64_t of_all = rows.empty() ? 0 : in_common(rows.front(), rows.back());
  return cut_into_runs(rows, [&](size_t i) {
    const int64_t prefix = in_common(rows[i - 1], rows[i]) - of_all;
    const int64_t shorter = std::min(length(rows[i - 1]), length(rows[i])) - of_all;
    return prefix >= kLongPrefixTokens &&
           static_cast<double>(prefix) >= kLongPrefixShare * static_cast<double>(shorter);
  });
}

// Large groups are cut into steps. Else all the rows of one system prompt would be learned before any of the next.
RowList Prefixes::grouped_order(std::span<const int64_t> all, int64_t step_rows, std::optional<int64_t> seed) const {
  RandomState random(seed.value_or(0));
  std::vector<RowList> pieces;
  for (const RowList& group : groups(sorted(all))) {
    const RowList rows = seed ? shuffled_within(*this, group, step_rows, random) : group;
    extend(pieces, cut_into_runs(rows, [&](size_t i) { return i % step_rows != 0; }));
  }
  std::ranges::sort(pieces, {}, [](const RowList& piece) { return std::ranges::min(piece); });
  const RowList places = ascending(std::ssize(pieces));
  RowList order;
  for (const int64_t index : seed ? random.shuffled(places) : places) extend(order, pieces[index]);
  return order;
}

}  // namespace finetune
