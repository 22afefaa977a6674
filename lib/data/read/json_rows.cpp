#include "base/error.h"
#include "data/lists.h"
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

// The members of an object, with their values still unread.
struct Members {
  std::vector<std::string> names;
  std::vector<JsonScanner> values;
  std::string openings;  // each value's first character
};

// Reads objects, each of which is a row, and lists of them.
struct RowReader {
  Table& table;
  std::vector<std::string> names;  // of the row before, which most rows repeat
  Table::Positions positions;

  void read(JsonScanner& scanner) {
    if (scanner.peek() != '[') return read_object(scanner);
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
    if (positions.empty() || row.names != names) {
      names = row.names;
      positions = table.declare(names, line);
    }
    std::vector<Cell> cells(names.size());
    for (size_t i = 0; i < names.size(); ++i) cells[i] = row[i];
    table.add_row(positions, cells, line);
  }
};

// Empty unless the whole file is one object.
Members sole_object(JsonScanner scanner) {
  Members members;
  if (scanner.peek() != '{') return {};
  scanner.each_member([&](std::string& key) {
    if (members.names.size() == kMaxColumns) scanner.fail(fmt::format("at most {} keys in an object", kMaxColumns));
    members.names.push_back(std::move(key));
    members.openings += scanner.peek();
    members.values.push_back(scanner);
    scanner.skip_value();
  });
  return scanner.peek() == '\0' ? members : Members();
}

// The keys of an object, or of the first object in a list.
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

// {"version": 1, "data": [{...}, ...]}: the only list whose first object has some of the requested columns.
std::optional<JsonScanner> wrapped_list(const Members& members, const Table& table) {
  if (table.count_known(members.names) > 0) return std::nullopt;
  const auto lists = filtered(members.values, [&](JsonScanner value) {
    return value.peek() == '[' && table.count_known(first_keys(value)) > 0;
  });
  return lists.size() == 1 ? std::optional(lists[0]) : std::nullopt;
}

// {"a": {"0": ..., "1": ...}, "b": ...}, which pandas writes by default, or the same with lists.
bool holds_columns(const Members& members, const Table& table) {
  const std::string& openings = members.openings;
  if (openings.empty() || openings.find_first_not_of(openings[0]) != std::string::npos) return false;
  // A file of one row looks the same, if its cells are all lists of turns, or all objects with fields.
  const std::vector<std::string> keys = first_keys(members.values[0]);
  if (openings[0] == '[' && std::ranges::count(keys, "role") + std::ranges::count(keys, "from") > 0) return false;
  const bool numbered =
      openings[0] == '{' && !keys.empty() && keys[0].find_first_not_of("0123456789") == std::string::npos;
  if (!numbered && table.reads_inside(members.names)) return false;
  const Table lists(filtered(table.columns(), &Table::Column::holds_lists));
  return openings[0] == '{' || (openings[0] == '[' && lists.count_known(members.names) == 0);
}

Values read_column(JsonScanner value) {
  Values column;
  if (value.peek() == '[') {
    value.each_item([&] { column.read(value); });
  } else {
    value.each_member([&](std::string& key) {
      column.names.push_back(std::move(key));
      column.read(value);
    });
  }
  return column;
}

void read_columns(const Members& members, const std::string& file, Table& table) {
  table.begin_file(file, "row");
  const Table::Positions positions = table.declare(members.names, 1);
  if (table.count_known(members.names) == 0) return;
  const std::vector<Values> columns = transformed(members.values, read_column);
  for (size_t i = 1; i < columns.size(); ++i) {
    if (columns[i].texts.size() == columns[0].texts.size() && columns[i].names == columns[0].names) continue;
    throw InputError("{}, line {}: the columns {} and {} do not have the same rows. Write one object a row.", file,
                     members.values[i].line(), excerpt(members.names[0]), excerpt(members.names[i]));
  }
  for (int64_t row = 0; row < std::ssize(columns[0].texts); ++row)
    table.add_row(positions, transformed(columns, [&](const Values& column) { return column[row]; }), row + 1);
}

}  // namespace

void read_json_rows(std::string_view text, const std::string& file, Table& table) {
  JsonScanner scanner(text, file);
  const Members members = sole_object(scanner);
  std::optional<JsonScanner> list = wrapped_list(members, table);
  if (!list && holds_columns(members, table)) return read_columns(members, file, table);
  table.begin_file(file, "line");
  RowReader rows{table};
  if (list) return rows.read(*list);
  for (; scanner.peek() != '\0'; scanner.take(',')) rows.read(scanner);
}

}  // namespace finetune
