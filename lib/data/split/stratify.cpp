#include "data/split/stratify.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "data/split/order.h"

namespace finetune {
namespace {

using Counts = std::vector<int64_t>;

// Shares out the draws by largest remainder, with ties broken at random.
Counts apportion(const Counts& sizes, int64_t draws, RandomState& random) {
  const auto total = static_cast<double>(std::reduce(sizes.begin(), sizes.end()));
  Counts drawn(sizes.size());
  std::map<double, std::vector<int64_t>, std::greater<>> by_remainder;
  int64_t left = draws;
  for (int64_t i = 0; i < std::ssize(sizes); ++i) {
    const double exact = static_cast<double>(sizes[i]) / total * static_cast<double>(draws);
    drawn[i] = static_cast<int64_t>(exact);
    left -= drawn[i];
    by_remainder[exact - std::floor(exact)].push_back(i);
  }
  for (auto tied = by_remainder.begin(); left > 0; ++tied) {
    std::vector<int64_t> lucky = random.shuffled(tied->second);
    lucky.resize(std::min(std::ssize(lucky), left));
    for (const int64_t i : lucky) ++drawn[i];
    left -= std::ssize(lucky);
  }
  return drawn;
}

}  // namespace

std::pair<Rows, Rows> stratify(const Table& table, size_t column, const Rows& rows, double second_share, int64_t seed) {
  std::map<std::string_view, Rows> strata;
  for (const int64_t row : rows) strata[table.at(row, column).text].push_back(row);
  Rows lone = rows;
  std::erase_if(lone, [&](int64_t row) { return strata[table.at(row, column).text].size() > 1; });
  std::erase_if(strata, [](const auto& stratum) { return stratum.second.size() == 1; });
  const int64_t total = std::ssize(rows) - std::ssize(lone);
  const auto second_size = static_cast<int64_t>(std::ceil(second_share * static_cast<double>(total)));
  if (second_size == 0) return {rows, {}};

  RandomState random(seed);
  Counts sizes;
  for (const auto& [value, members] : strata) sizes.push_back(std::ssize(members));
  const Counts kept = apportion(sizes, total - second_size, random);
  std::ranges::transform(sizes, kept, sizes.begin(), std::minus());
  apportion(sizes, second_size, random);  // the second part takes all the rest, but scikit-learn may still draw for it

  Rows first;
  Rows second;
  auto count = kept.begin();
  for (const auto& [value, members] : strata) {
    const Rows mixed = random.shuffled(members);
    const auto middle = mixed.begin() + *count++;
    first.insert(first.end(), mixed.begin(), middle);
    second.insert(second.end(), middle, mixed.end());
  }
  first = random.shuffled(std::move(first));
  first.insert(first.end(), lone.begin(), lone.end());
  return {std::move(first), random.shuffled(std::move(second))};
}

}  // namespace finetune
