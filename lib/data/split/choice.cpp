#include "data/split/choice.h"

#include <algorithm>
#include <set>
#include <unordered_map>

namespace finetune {
namespace {

SplitRows split_by_file(const Data& data, Rows rows, std::optional<Part> Source::*mark) {
  std::ranges::sort(rows);
  SplitRows parts;
  for (const int64_t row : rows) {
    const Source& source = data.sources[std::ranges::upper_bound(data.ends, row) - data.ends.begin()];
    parts.at(static_cast<size_t>((source.*mark).value_or(Part::Training))).push_back(row);
  }
  return parts;
}

// A column that names one set for all rows says where they came from, and divides nothing.
bool has_marked_splits(const Table& table, const std::string& column) {
  if (!table.in_any_file(column)) return false;
  std::set<std::optional<Part>> marks;
  const size_t index = table.index_of(column);
  for (int64_t row = 0; row < table.size() && marks.size() < 2; ++row)
    marks.insert(part_marked(table.at(row, index).text));
  return marks.size() > 1;
}

// Each distinct row is drawn once, and takes its copies with it. Without copies, this is the random split.
SplitRows split_distinct_rows(const Config& config, const Table& table, const Rows& rows,
                              const std::function<uint64_t(int64_t)>& hash_of, Notices& notices) {
  const auto draw = [&](const Rows& some) {
    return split_rows(table, some, config.preprocessing.split, config.split_seed());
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
  // With too few distinct rows to hold any out, the plain draw leads to the refusal that says so.
  if (parts[1].empty() && parts[2].empty()) return draw(rows);
  for (Rows& part : parts) {
    for (const int64_t row : Rows(part)) {
      if (copies.contains(row)) part.insert(part.end(), copies[row].begin(), copies[row].end());
    }
  }
  notices.note("Copies of a row go to its split. There are copies in {}.", table.describe(repeats));
  return parts;
}

}  // namespace

ChosenSplit choose_split(const Config& config, const Data& data, Rows rows,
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
      if (part > 0 && document_of(piece) == last_trained) tag.row_hash = 0;  // or its trained start would take it along
      examples.add(set->examples[index], tag);
      divided.at(part).rows.push_back(document_of(piece));
    }
    divided.at(part).examples = std::move(examples).finish();
  }
  sets = std::move(divided);
  notices.note("The documents are too few to split whole, so the held-out rows include the end of one.");
}

}  // namespace finetune
