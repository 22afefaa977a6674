#include "data/split.h"

#include <openssl/evp.h>
#include <zlib.h>

#include <cmath>
#include <unordered_map>

#include "base/strings.h"
#include "data/order.h"
#include "text/prompt_template.h"

namespace finetune {
namespace {

using Counts = std::vector<int64_t>;
using Shares = std::array<double, 3>;
using Sizes = std::array<int64_t, 3>;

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

// Two parts in which each value of the column keeps its share, drawn as scikit-learn's train_test_split draws them.
// A value that occurs once stays in the first part, as in Ludwig.
std::pair<Rows, Rows> stratify(const Table& table, size_t column, const Rows& rows, double second_share, int64_t seed) {
  std::map<std::string_view, Rows> strata;
  for (const int64_t row : rows) strata[table.at(row, column).text].push_back(row);
  const Rows lone = filtered(rows, [&](int64_t row) { return strata[table.at(row, column).text].size() == 1; });
  std::erase_if(strata, [](const auto& stratum) { return stratum.second.size() == 1; });
  const int64_t total = std::ssize(rows) - std::ssize(lone);
  const auto second_size = static_cast<int64_t>(std::ceil(second_share * static_cast<double>(total)));
  if (second_size == 0) return {rows, {}};

  RandomState random(seed);
  Counts sizes = transformed(strata, [](const auto& stratum) { return std::ssize(stratum.second); });
  const Counts kept = apportion(sizes, total - second_size, random);
  std::ranges::transform(sizes, kept, sizes.begin(), std::minus());
  apportion(sizes, second_size, random);  // unused, but advances the generator as scikit-learn does

  Rows first;
  Rows second;
  auto count = kept.begin();
  for (const auto& [value, members] : strata) {
    const Rows mixed = random.shuffled(members);
    extend(first, std::span(mixed).first(*count));
    extend(second, std::span(mixed).subspan(*count++));
  }
  first = random.shuffled(std::move(first));
  extend(first, lone);
  return {std::move(first), random.shuffled(std::move(second))};
}

// The random split's sizes, before small held-out sets are enlarged.
Sizes sizes_by_shares(int64_t count, const Shares& shares) {
  const auto exact = static_cast<double>(count);
  const int64_t training = std::min(count, static_cast<int64_t>(std::ceil(shares[0] * exact)));
  const int64_t rest = count - training;
  const int64_t validation = shares[2] > 0 ? std::min(rest, static_cast<int64_t>(shares[1] * exact)) : rest;
  return {training, validation, rest - validation};
}

SplitRows slices(const Rows& rows, const Sizes& sizes) {
  const auto validation = rows.begin() + sizes[0];
  const auto test = validation + sizes[1];
  return {Rows(rows.begin(), validation), Rows(validation, test), Rows(test, test + sizes[2])};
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

// `part_of` gives a row's split, as a Part or its number.
template <typename PartOf>
SplitRows split_by(const Rows& rows, PartOf part_of) {
  SplitRows parts;
  for (const int64_t row : rows) parts.at(static_cast<size_t>(part_of(row))).push_back(row);
  return parts;
}

// The split that a cell of the split column names: by 0, 1 or 2, or by a word such as `train`.
std::optional<Part> part_marked(std::string_view cell) {
  const std::optional<double> number = read_number(trim(cell));
  if (number == 0 || number == 1 || number == 2) return static_cast<Part>(static_cast<int>(number.value_or(0)));
  return part_in(cell);
}

SplitRows split_as_marked(const Table& table, Rows rows, const std::string& column) {
  std::ranges::sort(rows);
  return split_by(rows, [&](int64_t row) {
    const std::string_view mark = trim(table.cell(row, column).text);
    if (const std::optional<Part> part = part_marked(mark)) return *part;
    throw InputError(
        "{}: '{}' is {}. Write 0 for training, 1 for validation or 2 for test, or choose another "
        "preprocessing.split.type.",
        table.where(row), column, excerpt(mark));
  });
}

// Ludwig's hash of a cell, scaled to [0, 1). A row keeps its split as the dataset grows.
double split_hash(const Cell& cell) {
  std::string value(cell.missing() ? "NaN" : cell.text);
  if (cell.kind == Cell::Kind::Text) value = '"' + escape_as_ascii_json(value) + '"';
  const std::string json = "{\"value\": " + value + "}";
  std::array<uint8_t, 16> digest{};
  if (EVP_Digest(json.data(), json.size(), digest.data(), nullptr, EVP_md5(), nullptr) != 1)
    throw MachineError("The hash split needs MD5, which this system's OpenSSL forbids. Choose another split.");
  std::array<uint8_t, 25> base64{};
  const int size = EVP_EncodeBlock(base64.data(), digest.data(), digest.size());
  for (const uint8_t letter : {'+', '/'}) std::ranges::replace(base64, letter, '_');
  return std::ldexp(static_cast<uint32_t>(crc32(0, base64.data(), size)), -32);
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
  const Shares& shares = config.probabilities;
  Sizes sizes{};
  int64_t left = std::ssize(rows);
  for (size_t part = 0; part < sizes.size(); left -= sizes.at(part++))
    sizes.at(part) = std::min(left, static_cast<int64_t>(shares.at(part) * static_cast<double>(rows.size())));
  sizes.at(shares[2] > 0 ? 2 : shares[1] > 0 ? 1 : 0) += left;  // the rows that rounding down left over
  return slices(rows, sizes);
}

SplitRows split_in_strata(const Table& table, const Rows& rows, size_t column, const Shares& shares, int64_t seed) {
  if (shares[1] + shares[2] == 0) return {rows};
  auto [training, rest] = stratify(table, column, rows, 1 - shares[0], seed);
  if (shares[1] == 0) return {std::move(training), {}, std::move(rest)};
  auto [validation, test] = stratify(table, column, rest, shares[2] / (shares[1] + shares[2]), seed);
  return {std::move(training), std::move(validation), std::move(test)};
}

// Treats the type `auto` as `random`.
SplitRows split_rows(const Table& table, Rows rows, const SplitConfig& config, int64_t seed) {
  const Shares& shares = config.probabilities;
  if (config.may_be_random()) return split_randomly(rows, shares, seed);
  table.require(config.column, "preprocessing.split");
  const size_t column = table.index_of(config.column);
  if (config.type == SplitType::Fixed) return split_as_marked(table, std::move(rows), config.column);
  if (config.type == SplitType::Datetime) return split_by_time(table, std::move(rows), config);
  if (config.type == SplitType::Stratify) return split_in_strata(table, rows, column, shares, seed);
  return split_by(rows, [&](int64_t row) {
    const double place = split_hash(table.at(row, column));
    return place < shares[0] ? 0 : place < shares[0] + shares[1] ? 1 : 2;
  });
}

SplitRows split_by_file(const SourceRows& data, Rows rows, std::optional<Part> Source::*mark) {
  std::ranges::sort(rows);
  return split_by(rows, [&](int64_t row) {
    const Source& source = data.sources[std::ranges::upper_bound(data.ends, row) - data.ends.begin()];
    return (source.*mark).value_or(Part::Training);
  });
}

// A column that names the same split in every row only records where the rows came from.
bool has_marked_splits(const Table& table, const std::string& column) {
  if (!table.in_any_file(column)) return false;
  std::set<std::optional<Part>> marks;
  for (int64_t row = 0; row < table.size() && marks.size() < 2; ++row)
    marks.insert(part_marked(table.cell(row, column).text));
  return marks.size() > 1;
}

// The random split, except that duplicates of a row go to the same split as the row.
SplitRows split_distinct_rows(const Config& config, const Table& table, const Rows& rows,
                              const std::function<uint64_t(int64_t)>& hash_of, Notices& notices) {
  const auto draw = [&](const Rows& some) {
    return split_randomly(some, config.preprocessing.split.probabilities, config.split_seed());
  };
  std::unordered_map<uint64_t, int64_t> first_rows;
  std::unordered_map<int64_t, Rows> copies;  // by the first row
  Rows distinct;
  Rows repeats;
  for (const int64_t row : rows) {
    const auto [first, is_new] = first_rows.try_emplace(hash_of(row), row);
    (is_new ? distinct : repeats).push_back(row);
    if (!is_new) copies[first->second].push_back(row);
  }
  SplitRows parts = draw(distinct);
  if (repeats.empty()) return parts;
  // With too few distinct rows to hold any out, split all rows. The check of held-out rows then reports the cause.
  if (parts[1].empty() && parts[2].empty()) return draw(rows);
  for (Rows& part : parts) {
    for (const int64_t row : Rows(part)) {
      if (copies.contains(row)) extend(part, copies[row]);
    }
  }
  notices.note("Copies of a row go to its split. There are copies in {}.", table.describe(repeats));
  return parts;
}

}  // namespace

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

ChosenSplit choose_split(const Config& config, const SourceRows& data, Rows rows,
                         const std::function<uint64_t(int64_t row)>& hash_of, Notices& notices) {
  SplitConfig split = config.preprocessing.split;
  if (data.sources[0].given) {
    if (!split.may_be_random()) notices.note("preprocessing.split is not used, since the sets are given.");
    return {split_by_file(data, std::move(rows), &Source::given)};
  }
  const bool named = have_named_splits(data.sources);
  if (split.type == SplitType::Auto) {
    const bool marked = has_marked_splits(data.table, split.column);
    if (!marked && !named) return {split_distinct_rows(config, data.table, rows, hash_of, notices), /*drawn=*/true};
    notices.note("The data's own splits are kept, as {}. To split it anew, set preprocessing.split.type to random.",
                 marked ? fmt::format("the column '{}' gives them", split.column) : "the files' names give them");
    if (!marked) return {split_by_file(data, std::move(rows), &Source::named)};
    split.type = SplitType::Fixed;
  }
  const bool fixed = split.type == SplitType::Fixed;
  if (fixed && named && !data.table.in_any_file(split.column))
    return {split_by_file(data, std::move(rows), &Source::named)};
  if (named && !fixed) {
    notices.warn(
        "The dataset has files named to be held out, but preprocessing.split.type pools them and splits them anew. To "
        "keep them apart, remove that key.");
  }
  return {split_rows(data.table, std::move(rows), split, config.split_seed()), /*drawn=*/!fixed};
}

void divide_documents(std::array<NumberedExamples, 3>& sets, const std::array<double, 3>& shares, Notices& notices) {
  std::vector<std::pair<const NumberedExamples*, int64_t>> pieces;
  for (const NumberedExamples& set : sets) {
    for (int64_t index = 0; index < set.examples.size(); ++index) pieces.emplace_back(&set, index);
  }
  const std::array<int64_t, 3> sizes = sizes_by_shares(std::ssize(pieces), shares);
  const auto is_short = [&](size_t part) { return 2 * sets.at(part).examples.size() < sizes.at(part); };
  const auto has_long_document = [](const NumberedExamples& set) {
    return std::ranges::adjacent_find(set.rows) != set.rows.end();
  };
  if (std::ranges::none_of(std::array<size_t, 3>{0, 1, 2}, is_short) || std::ranges::none_of(sets, has_long_document))
    return;

  const auto document_of = [&](size_t piece) { return pieces[piece].first->rows[pieces[piece].second]; };
  const int64_t last_trained = document_of(sizes[0] - 1);
  std::array<NumberedExamples, 3> divided;
  for (size_t part = 0, piece = 0; part < divided.size(); ++part) {
    ExamplesBuilder examples;
    for (int64_t count = 0; count < sizes.at(part); ++count, ++piece) {
      const auto& [set, index] = pieces[piece];
      Tag tag = set->examples.tag(index);
      if (part > 0 && document_of(piece) == last_trained) tag.row_hash = 0;  // else it would count as trained
      examples.add(set->examples[index], tag);
      divided.at(part).rows.push_back(document_of(piece));
    }
    divided.at(part).examples = std::move(examples).finish();
  }
  sets = std::move(divided);
  notices.note("The documents are too few to split whole, so the held-out rows include the end of one.");
}

}  // namespace finetune
