#include "data/split/split.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "base/error.h"
#include "base/strings.h"
#include "data/split/keys.h"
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

using Shares = std::array<double, 3>;
using Sizes = std::array<int64_t, 3>;

SplitRows slices(const Rows& rows, const Sizes& sizes) {
  SplitRows parts;
  auto start = rows.begin();
  for (size_t part = 0; part < parts.size(); start += sizes.at(part++)) {
    parts.at(part).assign(start, start + sizes.at(part));
  }
  return parts;
}

SplitRows split_randomly(const Rows& rows, const Shares& shares, int64_t seed) {
  constexpr int64_t kFewestHeldOut = 3;
  Sizes sizes = sizes_by_shares(std::ssize(rows), shares);
  for (const size_t part : {2, 1}) {
    const int64_t moved = sizes.at(part) == 0 ? 0 : std::clamp<int64_t>(kFewestHeldOut - sizes.at(part), 0, sizes[0]);
    sizes[0] -= moved;
    sizes.at(part) += moved;
  }
  return slices(RandomState(seed).shuffled(rows), sizes);
}

SplitRows split_as_marked(const Table& table, Rows rows, const std::string& column) {
  std::ranges::sort(rows);
  const size_t index = table.index_of(column);
  SplitRows parts;
  for (const int64_t row : rows) {
    const std::string_view mark = trim(table.at(row, index).text);
    const std::optional<Part> part = part_marked(mark);
    if (!part) {
      throw InputError(
          "{}: '{}' is {}. Write 0 for training, 1 for validation or 2 for test, or choose another "
          "preprocessing.split.type.",
          table.where(row), column, excerpt(mark));
    }
    parts.at(static_cast<size_t>(*part)).push_back(row);
  }
  return parts;
}

SplitRows split_by_hash(const Table& table, const Rows& rows, size_t column, const Shares& shares) {
  SplitRows parts;
  for (const int64_t row : rows) {
    const double place = std::ldexp(split_hash(table.at(row, column)), -32);
    parts.at(place < shares[0] ? 0 : place < shares[0] + shares[1] ? 1 : 2).push_back(row);
  }
  return parts;
}

SplitRows split_by_time(const Table& table, Rows rows, const SplitConfig& config) {
  const size_t column = table.index_of(config.column);
  std::vector<double> times(table.size());
  const auto is_number = [&](int64_t row) { return read_number(trim(table.at(row, column).text)).has_value(); };
  const bool numbers = std::ranges::all_of(rows, is_number);
  for (const int64_t row : rows) {
    const std::string_view text = trim(table.at(row, column).text);
    const std::optional<double> time = numbers ? read_number(text) : read_time(text);
    if (!time) {
      throw InputError(
          "{}: '{}' is {}, which is not a date with the year first. Write it as 2024-01-31 or "
          "2024-01-31T13:45:00Z.",
          table.where(row), config.column, excerpt(text));
    }
    times[row] = *time;
  }
  std::ranges::stable_sort(rows, {}, [&](int64_t row) { return times[row]; });
  Sizes sizes{};
  int64_t left = std::ssize(rows);
  for (size_t part = 0; part < sizes.size(); left -= sizes.at(part++)) {
    sizes.at(part) =
        std::min(left, static_cast<int64_t>(config.probabilities.at(part) * static_cast<double>(rows.size())));
  }
  const Shares& shares = config.probabilities;
  sizes.at(shares[2] > 0 ? 2 : shares[1] > 0 ? 1 : 0) += left;  // which rounding down left over
  return slices(rows, sizes);
}

SplitRows split_in_strata(const Table& table, const Rows& rows, size_t column, const Shares& shares, int64_t seed) {
  if (shares[1] + shares[2] == 0) return {rows};
  auto [training, rest] = stratify(table, column, rows, 1 - shares[0], seed);
  if (shares[1] == 0) return {std::move(training), {}, std::move(rest)};
  auto [validation, test] = stratify(table, column, rest, shares[2] / (shares[1] + shares[2]), seed);
  return {std::move(training), std::move(validation), std::move(test)};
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

Rows sample_rows(int64_t rows, const PreprocessingConfig& config, int64_t seed) {
  const bool by_size = config.sample_size && *config.sample_size < rows;
  if (!by_size && config.sample_ratio >= 1) return ascending(rows);
  const double size =
      by_size ? static_cast<double>(*config.sample_size) : config.sample_ratio * static_cast<double>(rows);
  if (size < 1) {
    throw InputError("preprocessing.sample_ratio {} leaves less than one of the {} rows. Raise it.",
                     config.sample_ratio, rows);
  }
  Rows sample = RandomState(seed).permutation(rows);
  sample.resize(std::lrint(size));  // halves go to the even side, as in Python
  return sample;
}

std::optional<Part> part_marked(std::string_view cell) {
  const std::optional<double> number = read_number(trim(cell));
  if (number == 0 || number == 1 || number == 2) return static_cast<Part>(static_cast<int>(number.value_or(0)));
  return part_in(cell);
}

std::array<int64_t, 3> sizes_by_shares(int64_t count, const std::array<double, 3>& shares) {
  const auto exact = static_cast<double>(count);
  const int64_t training = std::min(count, static_cast<int64_t>(std::ceil(shares[0] * exact)));
  const int64_t rest = count - training;
  const int64_t validation = shares[2] > 0 ? std::min(rest, static_cast<int64_t>(shares[1] * exact)) : rest;
  return {training, validation, rest - validation};
}

SplitRows split_rows(const Table& table, Rows rows, const SplitConfig& config, int64_t seed) {
  if (config.may_be_random()) return split_randomly(rows, config.probabilities, seed);
  table.require(config.column, "preprocessing.split");
  const size_t column = table.index_of(config.column);
  if (config.type == SplitType::Fixed) return split_as_marked(table, std::move(rows), config.column);
  if (config.type == SplitType::Hash) return split_by_hash(table, rows, column, config.probabilities);
  if (config.type == SplitType::Datetime) return split_by_time(table, std::move(rows), config);
  return split_in_strata(table, rows, column, config.probabilities, seed);
}

}  // namespace finetune
