#include <algorithm>
#include <optional>

#include "base/error.h"
#include "data/read/json_scanner.h"
#include "data/read/readers.h"

namespace finetune {
namespace {

// The members of an object, or the items of a list, which have no names.
struct Values {
  std::vector<std::string> names;
  std::vector<std::string> texts;
  std::vector<Cell::Kind> kinds;

  void read(JsonScanner& scanner) { kinds.push_back(scanner.read_cell(texts.emplace_back())); }
  Cell operator[](size_t index) const { return {kinds[index], texts[index]}; }
};

// A member of a file that is one object, with a scanner at its value.
struct Member {
  std::string name;
  JsonScanner value;
  char opening;
};

class RowReader {
 public:
  explicit RowReader(Table& table) : table_(table) {}

  void read_list(JsonScanner& scanner) {
    scanner.each_item([&] { read_object(scanner); });
  }

  void read_object(JsonScanner& scanner) {
    scanner.peek();
    const int64_t line = scanner.line();
    Values row;
    scanner.each_member([&](std::string& key) {
      if (row.names.size() == kMaxColumns) scanner.fail(fmt::format("at most {} keys in a row", kMaxColumns));
      row.names.push_back(std::move(key));
      row.read(scanner);
    });
    if (positions_.empty() || row.names != names_) {
      names_ = row.names;
      positions_ = table_.declare(names_, line);
    }
    cells_.clear();
    for (size_t i = 0; i < names_.size(); ++i) cells_.push_back(row[i]);
    table_.add_row(positions_, cells_, line);
  }

 private:
  Table& table_;
  std::vector<std::string> names_;  // of the row before, which most rows repeat
  Table::Positions positions_;
  std::vector<Cell> cells_;
};

// Empty unless the whole file is one object.
std::vector<Member> sole_object(JsonScanner scanner) {
  std::vector<Member> members;
  if (scanner.peek() != '{') return {};
  scanner.each_member([&](std::string& key) {
    if (members.size() == kMaxColumns) scanner.fail(fmt::format("at most {} keys in an object", kMaxColumns));
    const char opening = scanner.peek();
    members.push_back({std::move(key), scanner, opening});
    scanner.skip_value();
  });
  if (scanner.peek() != '\0') members.clear();
  return members;
}

std::vector<std::string> names_of(const std::vector<Member>& members) {
  std::vector<std::string> names;
  names.reserve(members.size());
  for (const Member& member : members) names.push_back(member.name);
  return names;
}

// Of an object, or of the first object in a list.
std::vector<std::string> first_keys(JsonScanner value) {
  value.take('[');
  std::vector<std::string> keys;
  if (value.peek() != '{') return keys;
  value.each_member([&](std::string& key) {
    keys.push_back(std::move(key));
    value.skip_value();
  });
  return keys;
}

// {"version": 1, "data": [{...}, ...]}: the one list whose first object has some of the columns.
std::optional<JsonScanner> wrapped_list(const std::vector<Member>& members, const Table& table) {
  if (table.count_known(names_of(members)) > 0) return std::nullopt;
  std::vector<JsonScanner> lists;
  for (const Member& member : members) {
    if (member.opening == '[' && table.count_known(first_keys(member.value)) > 0) lists.push_back(member.value);
  }
  return lists.size() == 1 ? std::optional(lists[0]) : std::nullopt;
}

// A file of one row may look like columns too, if its cells are all lists of turns, or all objects with fields.
bool is_one_row(const std::vector<Member>& members, const Table& table) {
  const std::vector<std::string> keys = first_keys(members[0].value);
  if (members[0].opening == '[' && std::ranges::count(keys, "role") + std::ranges::count(keys, "from") > 0) return true;
  const bool numbered =
      members[0].opening == '{' && !keys.empty() && keys[0].find_first_not_of("0123456789") == std::string::npos;
  return !numbered && table.reads_inside(names_of(members));
}

// {"a": {"0": ..., "1": ...}, "b": ...}, which pandas writes by default, or the same with lists.
bool holds_columns(const std::vector<Member>& members, const Table& table) {
  if (members.empty()) return false;
  const char opening = members[0].opening;
  if (std::ranges::count(members, opening, &Member::opening) != std::ssize(members) || is_one_row(members, table))
    return false;
  std::vector<Table::Column> lists = table.columns();
  std::erase_if(lists, [](const Table::Column& column) { return !column.holds_lists; });
  return opening == '{' || (opening == '[' && Table(lists).count_known(names_of(members)) == 0);
}

Values read_column(Member member) {
  Values column;
  if (member.opening == '[') {
    member.value.each_item([&] { column.read(member.value); });
  } else {
    member.value.each_member([&](std::string& key) {
      column.names.push_back(std::move(key));
      column.read(member.value);
    });
  }
  return column;
}

void read_columns(const std::vector<Member>& members, const std::string& file, Table& table) {
  table.begin_file(file, "row");
  const std::vector<std::string> names = names_of(members);
  const Table::Positions positions = table.declare(names, 1);
  if (table.count_known(names) == 0) return;
  std::vector<Values> columns;
  for (const Member& member : members) {
    const Values& column = columns.emplace_back(read_column(member));
    if (column.texts.size() != columns[0].texts.size() || column.names != columns[0].names) {
      throw InputError("{}, line {}: the columns {} and {} do not have the same rows. Write one object a row.", file,
                       member.value.line(), excerpt(names[0]), excerpt(member.name));
    }
  }
  std::vector<Cell> cells(columns.size());
  for (int64_t row = 0; row < std::ssize(columns[0].texts); ++row) {
    std::ranges::transform(columns, cells.begin(), [&](const Values& column) { return column[row]; });
    table.add_row(positions, cells, row + 1);
  }
}

}  // namespace

void read_json_rows(std::string_view text, const std::string& file, Table& table) {
  JsonScanner scanner(text, file);
  const std::vector<Member> members = sole_object(scanner);
  std::optional<JsonScanner> list = wrapped_list(members, table);
  if (!list && holds_columns(members, table)) {
    read_columns(members, file, table);
    return;
  }
  table.begin_file(file, "line");
  RowReader rows(table);
  if (list) {
    rows.read_list(*list);
    return;
  }
  while (scanner.peek() != '\0') {
    scanner.peek() == '[' ? rows.read_list(scanner) : rows.read_object(scanner);
    scanner.take(',');
  }
}

}  // namespace finetune
