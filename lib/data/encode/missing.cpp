#include "data/encode/missing.h"

#include <algorithm>
#include <unordered_map>

#include "base/strings.h"

namespace finetune {
namespace {

// Of equally common values, the first.
Cell most_common(const Table& table, size_t column, const Rows& rows) {
  std::unordered_map<std::string_view, int64_t> counts;
  for (const int64_t row : rows) {
    if (const Cell cell = table.at(row, column); !cell.missing()) ++counts[cell.text];
  }
  Cell best;
  int64_t best_count = 0;
  for (const int64_t row : rows) {
    const Cell cell = table.at(row, column);
    if (cell.missing() || counts[cell.text] <= best_count) continue;
    best = cell;
    best_count = counts[cell.text];
  }
  return best;
}

// Gaps before the first value take that value, as in Ludwig.
void fill_from_neighbours(Table& table, size_t column, const Rows& rows) {
  const auto first = std::ranges::find_if(rows, [&](int64_t row) { return !table.at(row, column).missing(); });
  if (first == rows.end()) return;
  int64_t donor = *first;
  for (const int64_t row : rows) {
    if (table.at(row, column).missing()) table.set(row, column, table.at(donor, column));
    donor = row;
  }
}

// Says what it filled them with.
std::string fill(const FeatureConfig& feature, Table& table, Rows rows, const Rows& gaps) {
  const size_t column = table.index_of(feature.column);
  const MissingValues strategy = feature.missing_value_strategy;
  if (strategy == MissingValues::ForwardFill || strategy == MissingValues::BackFill) {
    std::ranges::sort(rows);  // neighbours in the file, even in a shuffled sample
    if (strategy == MissingValues::BackFill) std::ranges::reverse(rows);
    fill_from_neighbours(table, column, rows);
    return "a neighbouring row's value";
  }
  const std::string value(strategy == MissingValues::FillWithMode ? most_common(table, column, rows).text
                                                                  : std::string_view(feature.fill_value));
  for (const int64_t row : gaps) table.set(row, column, {Cell::Kind::Text, value});
  return excerpt(value);
}

void drop_if(bool (*is_empty)(const Cell&), const std::string& column, const Table& table, Rows& rows,
             Notices& notices) {
  const auto lacks = [&, index = table.index_of(column)](int64_t row) { return is_empty(table.at(row, index)); };
  Rows gaps;
  std::ranges::copy_if(rows, std::back_inserter(gaps), lacks);
  if (!gaps.empty()) notices.warn("Dropped {} with nothing in '{}'.", table.describe(gaps), column);
  std::erase_if(rows, lacks);
}

}  // namespace

Rows rows_without(const Table& table, size_t column, Rows rows) {
  std::erase_if(rows, [&](int64_t row) { return !table.at(row, column).missing(); });
  return rows;
}

void handle_missing(const FeatureConfig& feature, Table& table, Rows& rows, Notices& notices) {
  const Rows gaps = rows_without(table, table.index_of(feature.column), rows);
  if (gaps.empty()) return;
  const bool nothing_to_copy =
      gaps.size() == rows.size() && feature.missing_value_strategy != MissingValues::FillWithConst;
  if (feature.missing_value_strategy == MissingValues::DropRow || nothing_to_copy) {
    drop_missing(feature.column, table, rows, notices);
    return;
  }
  const std::string value = fill(feature, table, rows, gaps);
  notices.warn("'{}' is missing in {}, and was filled with {}. The feature's missing_value_strategy chooses that.",
               feature.column, table.describe(gaps), value);
}

void drop_missing(const std::string& column, const Table& table, Rows& rows, Notices& notices) {
  drop_if([](const Cell& cell) { return cell.missing(); }, column, table, rows, notices);
}

void drop_blank(const std::string& column, const Table& table, Rows& rows, Notices& notices) {
  drop_if([](const Cell& cell) { return trim(cell.text).empty(); }, column, table, rows, notices);
}

}  // namespace finetune
