#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace finetune {

constexpr size_t kMaxColumns = 100'000;
constexpr size_t kMaxCellBytes = size_t{256} << 20;

// A value as its file spells it, in UTF-8. Json is a number, true, false, a list or an object.
struct Cell {
  enum class Kind : uint8_t { Missing, Text, Json };
  Kind kind = Kind::Missing;
  std::string_view text;

  bool missing() const { return kind == Kind::Missing; }
};

// Indices of a table's rows.
using Rows = std::vector<int64_t>;

// The rows of some files, with only the columns that were asked for. Whatever the format, readers fill it the same
// way: begin_file, then declare the names, then add rows.
class Table {
 public:
  struct Column {
    std::string name;
    bool holds_lists = false;
    std::vector<std::string> other_names;  // for files that lack the name itself
  };
  // Where a file has one of the table's columns: among its names, and perhaps inside the cell there.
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

  explicit Table(const std::vector<Column>& columns);

  // Of the rows that are added from now on, keeps only those from `begin` up to `end`.
  void keep_only(int64_t begin, int64_t end) { window_ = {begin, end}; }
  // `unit` is what the file's places count: "line" or "row".
  void begin_file(std::string name, std::string_view unit);
  // How many columns these names would supply.
  size_t count_known(std::span<const std::string> names) const;
  // Whether a column is a field inside one of them.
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
  void set(int64_t row, size_t column, Cell cell);
  std::string where(int64_t row) const;          // "data.csv, line 7"
  std::string describe(const Rows& rows) const;  // "3 rows (the first at data.csv, line 7)"
  std::string describe(const Tally& tally) const;
  std::string where_in_current_file(int64_t place) const;

  // The first of the files' own columns, in their order.
  const std::vector<std::string>& names() const { return names_; }
  // Some of the files' other columns, with the rows that have them.
  const std::map<std::string, Tally>& unread() const { return unread_; }
  // A hash of the cells, whatever files and formats they came from.
  std::string fingerprint() const;

 private:
  struct File {
    std::string name;
    std::string_view unit;
    int64_t first_row;
    std::vector<bool> has_column;
    std::set<std::string> names;  // some of them, for messages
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
  std::vector<int64_t> places_;
  std::vector<Stored> cells_;  // [rows, columns]
  std::string text_;
  std::map<std::string, Tally> unread_;
  std::vector<std::pair<size_t, std::string>> declared_unread_;  // by the latest declare, with their positions
  size_t declared_ = 0;
  std::pair<int64_t, int64_t> window_ = {0, INT64_MAX};  // counted from the next row
};

// true, yes or 1; false, no or 0.
std::optional<bool> read_truth(std::string_view text);

// The start of a value in quotes, on one line, for a message.
std::string excerpt(std::string_view text);

}  // namespace finetune
