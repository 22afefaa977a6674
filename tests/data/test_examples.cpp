#include <catch2/catch.hpp>

#include "data/cache.h"
#include "data/examples.h"
#include "data/order.h"
#include "support/scratch.h"

namespace finetune {
namespace {

// Each row is its ids and the position of its first label.
Examples examples_of(const std::vector<std::pair<std::vector<int32_t>, int>>& rows) {
  ExamplesBuilder builder;
  for (const auto& [ids, first_label] : rows) {
    std::vector<int32_t> labels = ids;
    std::fill_n(labels.begin(), first_label, kNoLabel);
    builder.add({ids, labels});
  }
  return std::move(builder).finish();
}

}  // namespace

TEST_CASE("the common prefix stops where rows differ, or where a position predicts a label") {
  CHECK(common_prefix_length(examples_of({{{1, 2, 3, 4, 5}, 4}, {{1, 2, 9, 4, 5}, 4}})) == 2);
  CHECK(common_prefix_length(examples_of({{{1, 2, 3, 4, 5}, 4}, {{1, 2, 3, 4}, 2}})) == 1);
  CHECK(common_prefix_length(examples_of({{{1, 2, 3, 4, 5}, 4}})) == 3);
  CHECK(common_prefix_length(examples_of({{{1, 2, 3}, 0}})) == 0);
  CHECK(common_prefix_length({}) == 0);
  CHECK(longest_row(examples_of({{{1, 2}, 1}, {{1, 2, 3}, 1}, {{1, 2}, 1}})) == 3);
}

TEST_CASE("the fingerprint tells ids, labels and the ends of rows apart") {
  const std::string print = examples_of({{{1, 2}, 0}, {{3, 4}, 0}}).fingerprint();
  CHECK(print == examples_of({{{1, 2}, 0}, {{3, 4}, 0}}).fingerprint());
  CHECK(print != examples_of({{{1, 2, 3, 4}, 0}}).fingerprint());
  CHECK(print != examples_of({{{1, 2}, 0}, {{3, 4}, 1}}).fingerprint());
  CHECK(examples_of({{{1, 2}, 1}}).fingerprint() != examples_of({{{7, 2}, 1}}).fingerprint());
}

TEST_CASE("an epoch visits each dataset as often as its weight says, and draws a fraction anew") {
  const std::vector<int32_t> ids = {1, 2};
  ExamplesBuilder examples;
  for (int32_t row = 0; row < 30; ++row) examples.add({ids, ids}, {.dataset = 1 + (row / 10)});
  const Prefixes prefixes(std::move(examples).finish(), [](const Example&) { return 0; });
  const Config config{.datasets = {{.weight = 2.5}, {.weight = 0}, {.weight = 1}}};
  const Epochs epochs(config, prefixes);
  const RowList order = epochs.order(0, 4, /*grouped=*/false);
  REQUIRE(epochs.size() == 35);
  REQUIRE(order.size() == 35);
  for (int64_t row = 0; row < 10; ++row) {
    CHECK(order[row] == row);  // without shuffling
    CHECK(std::ranges::count(order, row) - 2 <= 1);
    CHECK(std::ranges::count(order, 10 + row) == 0);
    CHECK(std::ranges::count(order, 20 + row) == 1);
  }
  CHECK(order == epochs.order(0, 4, false));
  CHECK(order != epochs.order(1, 4, false));
}

TEST_CASE("a cache entry is locked while it is in use") {
  const testing::Scratch scratch;
  const CacheEntry entry(scratch.path(), "abcd");
  CHECK_FALSE(FileLock::try_acquire(scratch.path() / "locks/ab"));
}

TEST_CASE("a full cache drops the entry that was used longest ago") {
  const testing::Scratch scratch;
  const Splits splits{examples_of({{std::vector<int32_t>(1000, 7), 1}})};  // 8 kB
  Notices notices;
  const auto entry = [&](const char* key) { return CacheEntry(scratch.path(), key, 20'000); };
  entry("used").store(splits, notices);
  const Splits mapped = entry("idle").store(splits, notices);
  const auto now = fs::file_time_type::clock::now();
  fs::last_write_time(scratch.path() / "used.tokens", now - std::chrono::hours(2));
  fs::last_write_time(scratch.path() / "idle.tokens", now - std::chrono::hours(1));
  PictureSet pictures;
  REQUIRE(entry("used").load(notices, pictures));
  entry("new").store(splits, notices);
  CHECK(entry("used").load(notices, pictures));
  CHECK(entry("new").load(notices, pictures));
  CHECK_FALSE(entry("idle").load(notices, pictures));
  CHECK(mapped.training.fingerprint() == splits.training.fingerprint());
}

}  // namespace finetune
