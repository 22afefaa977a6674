#include <algorithm>
#include <catch2/catch.hpp>
#include <map>
#include <random>
#include <set>

#include "data/order.h"
#include "data/packing.h"

namespace finetune {
namespace {

// Each starts with the same `prefix` tokens, and has its second half learned.
Examples ragged_examples(int64_t count, int prefix, int longest, uint32_t seed) {
  std::mt19937 random(seed);
  ExamplesBuilder builder;
  for (int32_t row = 0; row < count; ++row) {
    std::vector<int32_t> ids(prefix, 1);
    ids.resize(prefix + 2 + (random() % longest), row + 2);
    std::vector<int32_t> labels = ids;
    std::fill_n(labels.begin(), (std::ssize(ids) + prefix + 1) / 2, kNoLabel);
    builder.add({ids, labels});
  }
  return std::move(builder).finish();
}

// Each row starts with part or all of an earlier one, and learns some of its tokens. Under every fifth seed, some
// labels are not the tokens themselves.
Examples branching_examples(uint32_t seed) {
  std::mt19937 random(seed);
  ExamplesBuilder builder;
  std::vector<std::vector<int32_t>> rows = {{}};
  for (uint32_t row = 0; row < 1 + (seed % 20); ++row) {
    std::vector<int32_t> ids = rows[random() % rows.size()];
    if (random() % 2 == 0) ids.resize(random() % (ids.size() + 1));
    for (size_t more = random() % 4 * 10; more > 0 || ids.size() < 2; more -= more > 0 ? 1 : 0)
      ids.push_back(random() % 50);
    std::vector<int32_t> labels = ids;
    std::fill_n(labels.begin(), random() % ids.size(), kNoLabel);
    if (seed % 5 == 0) labels[random() % ids.size()] = 7;
    builder.add({ids, labels});
    rows.push_back(ids);
  }
  return std::move(builder).finish();
}

// Row i asks about document i % count.
Examples documents(int32_t count, int32_t questions) {
  ExamplesBuilder builder;
  for (int32_t row = 0; row < count * questions; ++row) {
    std::vector<int32_t> ids(230, row % count);
    ids.resize(256, 100 + row);
    builder.add({ids, ids});
  }
  return std::move(builder).finish();
}

int64_t total_length(const Packer& packer, const RowList& rows) {
  int64_t total = 0;
  for (const int64_t row : rows) total += std::ssize(packer.examples()[row].input_ids);
  return total;
}

size_t count_distinct_tokens(const Examples& examples) {
  std::set<std::vector<int32_t>> prefixes;
  for (int64_t row = 0; row < examples.size(); ++row) {
    const auto ids = examples[row].input_ids;
    for (size_t length = 1; length <= ids.size(); ++length) prefixes.emplace(ids.begin(), ids.begin() + length);
  }
  return prefixes.size();
}

// How often each label is learned, by all that decides its loss: the id, position and dropout key of each token that
// its predictor attends to.
std::map<std::vector<int64_t>, int64_t> lessons_of(const MicroBatch& micro_batch) {
  std::vector<std::vector<int64_t>> contexts;  // by token
  std::vector<size_t> last_tokens;
  for (size_t node = 0; node < micro_batch.lengths.size(); ++node) {
    const int64_t parent = micro_batch.parents.empty() ? -1 : micro_batch.parents[node];
    std::vector<int64_t> context = parent < 0 ? std::vector<int64_t>() : contexts[last_tokens[parent]];
    for (int64_t i = 0; i < micro_batch.lengths[node]; ++i) {
      const size_t token = contexts.size();
      context.insert(context.end(),
                     {micro_batch.input_ids[token], micro_batch.positions[token], micro_batch.dropout_keys[token]});
      contexts.push_back(context);
    }
    last_tokens.push_back(contexts.size() - 1);
  }
  std::map<std::vector<int64_t>, int64_t> lessons;
  for (size_t i = 0; i < micro_batch.labels.size(); ++i) {
    std::vector<int64_t> lesson = contexts[micro_batch.label_tokens[i]];
    lesson.push_back(micro_batch.labels[i]);
    lessons[lesson] += micro_batch.label_counts.empty() ? 1 : micro_batch.label_counts[i];
  }
  return lessons;
}

RowList all_of(const std::vector<RowList>& lists) {
  RowList rows;
  for (const RowList& list : lists) rows.insert(rows.end(), list.begin(), list.end());
  std::ranges::sort(rows);
  return rows;
}

}  // namespace

TEST_CASE("micro-batches hold every row and label once, within the budget") {
  for (uint32_t seed = 0; seed < 50; ++seed) {
    const Packer packer(ragged_examples(2 + seed, 8, 40, seed), {seed % 2 == 0 ? INT64_MAX : 0}, {});
    const RowList rows = ascending(packer.examples().size());
    const int64_t budget = 50 + (3 * seed);
    const std::vector<RowList> cuts = packer.cut(rows, budget);
    CHECK(all_of(cuts) == rows);
    int64_t labels = 0;
    for (const RowList& cut : cuts) {
      const MicroBatch micro_batch = packer.pack(cut);
      CHECK(micro_batch.tokens() <= budget);
      CHECK(micro_batch.tokens() == total_length(packer, cut) - (seed % 2 == 0 ? 8 * (std::ssize(cut) - 1) : 0));
      labels += std::ssize(micro_batch.labels);
    }
    for (const int64_t row : rows) labels -= count_labels(packer.examples()[row]);
    CHECK(labels == 0);
  }
}

TEST_CASE("ranks get equal cost, not equal rows") {
  const Packer packer(ragged_examples(128, 0, 1000, 1), {0}, {0.1, 1e-3});
  const std::vector<RowList> shares = packer.deal(ascending(128), 8);
  CHECK(all_of(shares) == ascending(128));
  std::vector<double> costs;
  for (const RowList& share : shares) costs.push_back(packer.cost(share));
  CHECK(std::ranges::max(costs) < 1.01 * std::ranges::min(costs));
  CHECK(std::ranges::count_if(packer.deal(ascending(2), 3), &RowList::empty) == 1);
}

TEST_CASE("a tree learns what its rows do, under the same dropout keys, and computes each token about once") {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    const Examples examples = branching_examples(seed);
    const RowList rows = ascending(examples.size());
    const Packer packer(examples, {}, {});
    const MicroBatch micro_batch = packer.pack(rows);
    CHECK(lessons_of(micro_batch) == lessons_of(Packer(examples, {0}, {}).pack(rows)));
    CHECK(std::ssize(micro_batch.labels) < micro_batch.tokens());
    CHECK(std::ranges::is_sorted(micro_batch.parents));
    CHECK(micro_batch.tokens() == packer.tokens(rows));
    if (seed % 5 > 0) CHECK(micro_batch.tokens() <= 1.15 * count_distinct_tokens(examples));
  }
}

TEST_CASE("a prefix is not shared where that would save less than it costs") {
  const Packer packer(ragged_examples(4, 1, 1000, 1), {}, {});
  CHECK(packer.pack(ascending(4)).parents.empty());
}

TEST_CASE("rows that each continue the last are one chain, which computes each token once") {
  constexpr int64_t kRows = 90;  // further on, a node of 30 tokens would not pay
  ExamplesBuilder builder;
  for (int64_t row = 1; row <= kRows; ++row) {
    const std::vector<int32_t> ids(row * 30, 5);
    builder.add({ids, ids});
  }
  const Packer packer(std::move(builder).finish(), {}, {});
  const std::vector<PrefixNode> nodes = packer.prefixes().tree(RandomState(1).permutation(kRows));
  REQUIRE(std::ssize(nodes) == kRows);
  for (int64_t depth = 0; depth < kRows; ++depth) {
    const PrefixNode& node = nodes[depth];
    CHECK(std::vector{node.parent, node.begin, node.end, node.rows.front(), std::ssize(node.rows)} ==
          std::vector{depth - 1, depth * 30, (depth + 1) * 30, depth, kRows - depth});
  }
}

TEST_CASE("rows that share stay together, as far as balance and the budget allow") {
  const Packer packer(documents(4, 8), {}, {.per_micro_batch = 40});
  const RowList rows = RandomState(1).permutation(32);
  const auto computed = [&](const std::vector<RowList>& parts) {
    std::vector<int64_t> tokens;
    for (const RowList& part : parts) tokens.push_back(packer.tokens(part));
    return tokens;
  };
  CHECK(computed(packer.deal(rows, 2)) == std::vector<int64_t>(2, 2 * (230 + (8 * 26))));
  CHECK(computed(packer.deal(rows, 8)) == std::vector<int64_t>(8, 230 + (4 * 26)));
  CHECK(computed(packer.cut(rows, 800)) == std::vector<int64_t>(4, 230 + (8 * 26)));  // though three would fit
  CHECK(computed(packer.cut(rows, 2000, 2)).size() == 2);
}

TEST_CASE("grouping shuffles documents whole, but no more rows together than a step has") {
  const Packer packer(documents(12, 8), {0}, {});  // the order does not depend on what may be shared
  const auto count_changes = [](const RowList& order) {
    int changes = 0;
    for (size_t i = 1; i < order.size(); ++i) changes += order[i] % 12 != order[i - 1] % 12 ? 1 : 0;
    return changes;
  };
  const Prefixes& prefixes = packer.prefixes();
  CHECK(all_of({prefixes.grouped_order(ascending(96), 16, 1)}) == ascending(96));
  CHECK(count_changes(prefixes.grouped_order(ascending(96), 16, 1)) == 11);
  CHECK(prefixes.grouped_order(ascending(96), 16, 1) != prefixes.grouped_order(ascending(96), 16, 2));
  CHECK(all_of({prefixes.grouped_order(ascending(96), 4, 1)}) == ascending(96));
  CHECK(count_changes(prefixes.grouped_order(ascending(96), 4, 1)) > 18);
  CHECK(prefixes.grouped_order(ascending(96), 16, std::nullopt)[8] == 1);
}

}  // namespace finetune
