#include <algorithm>
#include <catch2/catch.hpp>
#include <random>

#include "data/packing.h"
#include "data/split/order.h"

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

RowList all_of(const std::vector<RowList>& lists) {
  RowList rows;
  for (const RowList& list : lists) rows.insert(rows.end(), list.begin(), list.end());
  std::ranges::sort(rows);
  return rows;
}

}  // namespace

TEST_CASE("passes hold every row and label once, within the budget") {
  for (uint32_t seed = 0; seed < 50; ++seed) {
    const Packer packer(ragged_examples(2 + seed, 8, 40, seed), seed % 2 == 0, {});
    const RowList rows = ascending(packer.examples().size());
    const int64_t budget = 50 + (3 * seed);
    const std::vector<RowList> cuts = packer.cut(rows, budget);
    CHECK(all_of(cuts) == rows);
    int64_t labels = 0;
    for (const RowList& cut : cuts) {
      const Pass pass = packer.pack(cut);
      CHECK(pass.tokens() <= budget);
      CHECK(pass.prefix == (seed % 2 == 0 ? 8 : 0));
      labels += std::ssize(pass.labels);
    }
    for (const int64_t row : rows) labels -= count_labels(packer.examples()[row]);
    CHECK(labels == 0);
  }
}

TEST_CASE("ranks get equal cost, not equal rows") {
  const Packer packer(ragged_examples(128, 0, 1000, 1), false, {0.1, 1e-3});
  const std::vector<RowList> shares = packer.deal(ascending(128), 8);
  CHECK(all_of(shares) == ascending(128));
  std::vector<double> costs;
  for (const RowList& share : shares) {
    double& cost = costs.emplace_back();
    for (const int64_t row : share) cost += packer.cost(row);
  }
  CHECK(std::ranges::max(costs) < 1.01 * std::ranges::min(costs));
  CHECK(std::ranges::count_if(packer.deal(ascending(2), 3), &RowList::empty) == 1);
}

}  // namespace finetune
