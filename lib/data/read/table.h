#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "data/examples.h"

namespace finetune {

// A table's cells, and the values that can be read from their text.
// A value as its file spells it, in UTF-8. Json is a number, true, false, a list or an object.
struct Cell {
  enum class Kind : uint8_t { Missing, Text, Json };
  Kind kind = Kind::Missing;
  std::string_view text;

  bool missing() const { return kind == Kind::Missing; }
};

// true, yes or 1; false, no or 0.
std::optional<bool> read_truth(std::string_view text);
// A finite number, with nothing else in the text.
std::optional<double> read_number(std::string_view text);
// Seconds since 1970, from ISO 8601 or the like: the year comes first, and the time and zone may be left out.
// 01/02/2024 is ambiguous, and gives no value.
std::optional<double> read_time(std::string_view text);

std::string lower_case(std::string_view text);
// The start of a value in quotes, on one line, for a message.
std::string excerpt(std::string_view text);

constexpr size_t kMaxColumns = 100'000;
constexpr size_t kMaxCellBytes = size_t{256} << 20;

// Indices of a table's rows.
using Rows = std::vector<int64_t>;

// The rows of the data files, with only the requested columns. A reader of any format calls begin_file, then declare
// with the file's column names, then add_row.
class Table {
 public:
  struct Column {
    std::string name;
    bool holds_lists = false;
    std::vector<std::string> other_names;  // tried in order, in files that lack `name`
    bool text_only = false;                // a picture inside a cell is an error
  };
  // Where a file holds a requested column: an index into its names, and the path to a field inside that cell.
  struct Position {
    size_t index;
    std::vector<std::string> field;
  };
  using Positions = std::vector<std::optional<Position>>;  // by column
  struct Tally {
    int64_t rows = 0;
    int64_t first_row = 0;
    int64_t truths = 0;  // of an unread column: the rows that are true, and those that are false
    int64_t falsehoods = 0;
  };

  static constexpr size_t kMostNames = 1000;

  explicit Table(const std::vector<Column>& columns);

  // Of the rows that are added from now on, keeps only those from `begin` up to `end`.
  void keep_only(int64_t begin, int64_t end) { window_ = {begin, end}; }
  // `unit` is what `place` counts in messages: "line" or "row".
  void begin_file(std::string name, std::string_view unit);
  // How many of the requested columns a file with these column names would supply.
  size_t count_known(std::span<const std::string> names) const;
  // Whether a requested column is a field inside one of the named columns.
  bool reads_inside(std::span<const std::string> names) const;
  // Names match whatever their case and the spaces around them, but an exact match comes first.
  Positions declare(std::span<const std::string> names, int64_t place);
  // `cells` is in the order of the declared names.
  void add_row(const Positions& positions, std::span<const Cell> cells, int64_t place);

  const std::vector<Column>& columns() const { return columns_; }
  size_t index_of(std::string_view column) const;
  bool in_any_file(std::string_view column) const;
  // An InputError if a file lacks the column. `user` is the setting that asks for it.
  void require(std::string_view column, std::string_view user) const;

  int64_t size() const { return std::ssize(places_); }
  Cell at(int64_t row, size_t column) const;
  Cell cell(int64_t row, std::string_view column) const { return at(row, index_of(column)); }
  std::vector<std::string_view> texts(int64_t row, const std::vector<std::string>& columns) const;
  void set(int64_t row, size_t column, Cell cell);
  OrderedJson record(int64_t row) const;  // the cells that are not missing, by column
  RowOrigin origin(int64_t row) const;
  std::string where(int64_t row) const;            // "data.csv, line 7"
  std::string describe(const Tally& tally) const;  // "3 rows (the first at data.csv, line 7)"
  std::string describe(const Rows& rows) const { return describe(Tally{std::ssize(rows), std::ranges::min(rows)}); }
  std::string where_in_current_file(int64_t place) const;

  // The first few of the files' column names, in file order.
  const std::vector<std::string>& names() const { return names_; }
  // All of them, unless there are more than kMostNames.
  const std::vector<std::string>& all_names() const { return all_names_; }
  // The first few columns that were not requested, with the rows that fill them.
  const std::map<std::string, Tally>& unread() const { return unread_; }
  // A hash of the cells, whatever files and formats they came from.
  std::string fingerprint() const;

 private:
  struct File {
    std::string name;
    std::string_view unit;
    int64_t first_row;
    std::vector<bool> has_column;
    std::set<std::string> names;  // the first few, for messages
    int64_t rows_read = 0;        // kept or not
  };
  struct Stored {
    size_t offset;
    uint32_t size;
    Cell::Kind kind;
  };

  Stored store(Cell cell);

  std::vector<Column> columns_;
  std::vector<File> files_;
  std::vector<std::string> names_;
  std::vector<std::string> all_names_;
  std::set<std::string> known_names_;
  std::vector<int64_t> places_;
  std::vector<int64_t> indices_;  // as in RowOrigin
  std::vector<Stored> cells_;     // [rows, columns]
  std::string text_;
  std::map<std::string, Tally> unread_;
  std::vector<std::pair<size_t, std::string>> declared_unread_;  // by the latest declare, with their positions
  size_t declared_ = 0;
  std::pair<int64_t, int64_t> window_ = {0, INT64_MAX};  // counted from the next row
};

}  // namespace finetune
