#include "data/read/table.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>

#include "base/error.h"
#include "base/sha256.h"
#include "base/strings.h"
#include "base/unicode.h"
#include "data/lists.h"
#include "data/read/json_scanner.h"

namespace finetune {
namespace {

class TimeText {
 public:
  explicit TimeText(std::string_view text) : rest_(text) {}

  bool take(std::string_view letters) {
    if (rest_.empty() || letters.find(rest_[0]) == std::string_view::npos) return false;
    rest_.remove_prefix(1);
    return true;
  }

  int number(size_t fewest_digits, size_t most_digits, int largest) {
    const std::string_view digits = rest_.substr(0, std::min(most_digits, rest_.find_first_not_of("0123456789")));
    const int value = spelled_number<int>(digits).value_or(0);
    rest_.remove_prefix(digits.size());
    good_ = good_ && digits.size() >= fewest_digits && value <= largest;
    return value;
  }

  double time_of_day() {
    double seconds = 3600 * number(1, 2, 23);
    if (take(":")) seconds += 60 * number(2, 2, 59);
    if (take(":")) seconds += number(2, 2, 60);
    if (!take(".,")) return seconds;
    const size_t before = rest_.size();
    const int fraction = number(1, 9, INT32_MAX);
    return seconds + fraction / std::pow(10, before - rest_.size());
  }

  int zone_offset() {
    take(" ");
    if (rest_ == "Z" || rest_ == "UTC") rest_ = {};
    const int sign = take("+") ? 1 : take("-") ? -1 : 0;
    if (sign == 0) return 0;
    const int hours = number(2, 2, 23);
    take(":");
    return sign * (3600 * hours + 60 * number(0, 2, 59));
  }

  bool read_well() const { return good_ && rest_.empty(); }

 private:
  std::string_view rest_;
  bool good_ = true;
};

}  // namespace

std::optional<bool> read_truth(std::string_view text) {
  const std::string word = ascii_lower(trim(text).substr(0, 6));
  if (word == "true" || word == "1" || word == "1.0" || word == "yes") return true;
  if (word == "false" || word == "0" || word == "0.0" || word == "no") return false;
  return std::nullopt;
}

std::optional<double> read_number(std::string_view text) {
  const std::optional<double> number = spelled_number<double>(text);
  return number && std::isfinite(*number) ? number : std::nullopt;
}

std::optional<double> read_time(std::string_view text) {
  namespace chrono = std::chrono;
  TimeText time(text);
  const chrono::year year(time.number(4, 4, 9999));
  const chrono::month month(time.take("-/.") ? time.number(1, 2, 12) : 0);
  const chrono::day day(time.take("-/.") ? time.number(1, 2, 31) : 1);
  double seconds = time.take("T ") ? time.time_of_day() : 0;
  seconds -= time.zone_offset();
  const chrono::year_month_day date(year, month, day);
  if (!time.read_well() || !date.ok()) return std::nullopt;
  return 86400 * static_cast<double>(chrono::sys_days(date).time_since_epoch().count()) + seconds;
}

std::string lower_case(std::string_view text) {
  std::string result;
  for (const char32_t code : unicode::codes_of(text)) unicode::append(result, unicode::to_lower(code));
  return result;
}

std::string excerpt(std::string_view text) {
  std::string start = printable(utf8_prefix(text, 60));
  replace_all(start, "\n", "\\n");
  return fmt::format("'{}{}'", start, text.size() > 60 ? "..." : "");
}

namespace {

constexpr size_t kNamesShown = 50;

// Ludwig writes punctuation in names as _, so its configs may spell a column either way.
std::string loose_name(std::string_view name) {
  std::string result = lower_case(name);
  for (const std::string_view unseen : {"\u00A0", "\u200B", "\uFEFF"}) replace_all(result, unseen, " ");
  for (char& letter : result) {
    if (std::string_view("(){}.:\"'[]").find(letter) != std::string_view::npos) letter = '_';
  }
  return std::string(trim(result));
}

std::string advice_on_missing(std::string_view column, const std::vector<std::string>& names) {
  if (const std::vector<std::string> path = field_path(column);
      path.size() > 1 && std::ranges::count(names, path[0]) > 0) {
    return fmt::format("No row has that field inside '{}'. Check its keys.", path[0]);
  }
  if (const auto close = nearest(column, names)) return fmt::format("Did you mean '{}'?", *close);
  for (const char* chat : {"messages", "conversations"}) {
    if (std::ranges::count(names, chat) > 0)
      return fmt::format("To train on conversations, set prompt.chat.column to {}.", chat);
  }
  return "Name one of them in the config, or add the column or the header to the file.";
}

// Finds requested columns among a file's column names.
class ColumnFinder {
 public:
  explicit ColumnFinder(std::span<const std::string> names) : names_(names), loose_(transformed(names, loose_name)) {}

  // More than one position means that the name is ambiguous.
  std::vector<Table::Position> find(const Table::Column& column) const {
    std::vector<Table::Position> found = find_name(column.name);
    for (size_t i = 0; found.empty() && i < column.other_names.size(); ++i) found = find_name(column.other_names[i]);
    return found;
  }

 private:
  // A name that matches as a whole, dots and all, comes before a field inside another column.
  std::vector<Table::Position> find_name(const std::string& name) const {
    std::vector<Table::Position> found;
    for (const std::vector<std::string>& path : {std::vector{name}, field_path(name)}) {
      const auto search = [&](std::span<const std::string> names, const std::string& wanted) {
        for (size_t i = 0; i < names.size(); ++i) {
          if (names[i] == wanted) found.push_back({i, {path.begin() + 1, path.end()}});
        }
        return !found.empty();
      };
      if (search(names_, path[0]) || search(loose_, loose_name(path[0]))) break;
    }
    return found;
  }

  std::span<const std::string> names_;
  std::vector<std::string> loose_;
};

}  // namespace

Table::Table(const std::vector<Column>& columns) {
  for (const Column& column : columns) {
    const auto same = std::ranges::find(columns_, column.name, &Column::name);
    if (same == columns_.end()) {
      columns_.push_back(column);
    } else {
      same->holds_lists |= column.holds_lists;
      same->text_only |= column.text_only;
      if (same->other_names.empty()) same->other_names = column.other_names;
    }
  }
  for (Column& column : columns_) {  // a requested name is never another column's alias
    std::erase_if(column.other_names,
                  [&](const std::string& name) { return std::ranges::count(columns_, name, &Column::name) > 0; });
  }
}

void Table::begin_file(std::string name, std::string_view unit) {
  files_.push_back({std::move(name), unit, size(), std::vector<bool>(columns_.size())});
}

size_t Table::count_known(std::span<const std::string> names) const {
  const ColumnFinder finder(names);
  return std::ranges::count_if(columns_, [&](const Column& column) { return !finder.find(column).empty(); });
}

bool Table::reads_inside(std::span<const std::string> names) const {
  const ColumnFinder finder(names);
  return std::ranges::any_of(columns_, [&](const Column& column) {
    const std::vector<Position> found = finder.find(column);
    return !found.empty() && !found[0].field.empty();
  });
}

Table::Positions Table::declare(std::span<const std::string> names, int64_t place) {
  File& file = files_.back();
  for (const std::string& name : names) {
    if (file.names.size() < kNamesShown && !name.empty()) file.names.insert(name);
    if (names_.size() < kNamesShown && !name.empty() && std::ranges::count(names_, name) == 0) names_.push_back(name);
    if (all_names_.size() <= kMostNames && !name.empty() && known_names_.insert(name).second)
      all_names_.push_back(name);
  }
  const ColumnFinder finder(names);
  Positions positions(columns_.size());
  std::vector<bool> read(names.size());
  for (size_t column = 0; column < columns_.size(); ++column) {
    const std::string& name = columns_[column].name;
    const std::vector<Position> found = finder.find(columns_[column]);
    if (found.size() > 1) {
      throw InputError("{}: both {} and {} could be the column '{}'. Rename one of them.", where_in_current_file(place),
                       excerpt(names[found[0].index]), excerpt(names[found[1].index]), name);
    }
    if (found.empty()) continue;
    positions[column] = found[0];
    read[found[0].index] = true;
    if (found[0].field.empty()) file.has_column[column] = true;  // else add_row finds out
  }
  declared_ = names.size();
  declared_unread_.clear();
  for (size_t i = 0; i < names.size() && declared_unread_.size() < kNamesShown; ++i) {
    if (!read[i] && !names[i].empty()) declared_unread_.emplace_back(i, names[i]);
  }
  return positions;
}

void Table::add_row(const Positions& positions, std::span<const Cell> cells, int64_t place) {
  const bool wanted = window_.first <= 0 && window_.second > 0;
  window_ = {window_.first - 1, window_.second - 1};
  const int64_t index_in_file = files_.back().rows_read++;
  if (!wanted) return;
  for (const auto& [index, name] : declared_unread_) {
    const bool empty = cells.size() == declared_ && (cells[index].text.empty() || cells[index].text == "[]");
    if (empty || (unread_.size() == kNamesShown && !unread_.contains(name))) continue;
    Tally& tally = unread_.try_emplace(name, Tally{0, size()}).first->second;
    ++tally.rows;
    if (const auto truth = index < cells.size() ? read_truth(cells[index].text) : std::nullopt)
      ++(*truth ? tally.truths : tally.falsehoods);
  }
  std::string field;
  for (size_t column = 0; column < positions.size(); ++column) {
    const std::optional<Position>& position = positions[column];
    Cell cell = position && position->index < cells.size() ? cells[position->index] : Cell{};
    if (position && !position->field.empty()) cell = field_of(cell, position->field, field);
    if (!cell.missing()) files_.back().has_column[column] = true;
    if (cell.text.size() > kMaxCellBytes) {
      throw InputError("{}: a cell holds {}, and the limit is {}. Split it over several rows.",
                       where_in_current_file(place), format_bytes(std::ssize(cell.text)), format_bytes(kMaxCellBytes));
    }
    cells_.push_back(store(cell));
  }
  places_.push_back(place);
  indices_.push_back(index_in_file);
}

size_t Table::index_of(std::string_view column) const {
  const auto found = std::ranges::find(columns_, column, &Column::name);
  ensure(found != columns_.end(), "a column that is used was asked for");
  return found - columns_.begin();
}

bool Table::in_any_file(std::string_view column) const {
  return std::ranges::any_of(files_, [&](const File& file) { return file.has_column[index_of(column)]; });
}

void Table::require(std::string_view column, std::string_view user) const {
  for (const File& file : files_) {
    if (file.has_column[index_of(column)] || file.names.empty()) continue;
    const auto names =
        transformed(file.names, [](const std::string& name) { return std::string(utf8_prefix(name, 200)); });
    throw InputError("{}: no column '{}', which {} needs. Its columns are {}{}. {}", file.name, column, user,
                     join(transformed(file.names, excerpt)), names.size() == kNamesShown ? " and perhaps more" : "",
                     advice_on_missing(column, names));
  }
}

Cell Table::at(int64_t row, size_t column) const {
  const Stored& stored = cells_[row * columns_.size() + column];
  return {stored.kind, std::string_view(text_).substr(stored.offset, stored.size)};
}

std::vector<std::string_view> Table::texts(int64_t row, const std::vector<std::string>& columns) const {
  return transformed(columns, [&](const std::string& column) { return cell(row, column).text; });
}

void Table::set(int64_t row, size_t column, Cell cell) { cells_[row * columns_.size() + column] = store(cell); }

OrderedJson Table::record(int64_t row) const {
  OrderedJson cells = OrderedJson::object();
  for (size_t column = 0; column < columns_.size(); ++column) {
    const Cell cell = at(row, column);
    if (cell.missing()) continue;
    OrderedJson& value = cells[columns_[column].name];
    if (cell.kind == Cell::Kind::Json) value = OrderedJson::parse(cell.text, nullptr, /*allow_exceptions=*/false);
    if (cell.kind == Cell::Kind::Text || value.is_discarded()) value = cell.text;
  }
  return cells;
}

RowOrigin Table::origin(int64_t row) const {
  const File& file = *std::prev(std::ranges::upper_bound(files_, row, {}, &File::first_row));
  return {file.name, file.unit, places_[row], indices_[row]};
}

std::string Table::where(int64_t row) const {
  const auto [file, unit, line, index] = origin(row);
  return fmt::format("{}, {} {}", file, unit, line);
}

std::string Table::describe(const Tally& tally) const {
  const std::string first = where(tally.first_row);
  return tally.rows == 1 ? fmt::format("1 row ({})", first)
                         : fmt::format("{} rows (the first at {})", tally.rows, first);
}

// Missing cells add nothing, so the hash stays when a later release looks for more columns.
std::string Table::fingerprint() const {
  Sha256 hash;
  for (int64_t row = 0; row < size(); ++row) {
    for (size_t column = 0; column < columns_.size(); ++column) {
      const Cell cell = at(row, column);
      if (!cell.missing()) hash.add(fmt::format("{} {}:", columns_[column].name, cell.text.size())).add(cell.text);
    }
    hash.add("\n");
  }
  return hash.finish();
}

std::string Table::where_in_current_file(int64_t place) const {
  return fmt::format("{}, {} {}", files_.back().name, files_.back().unit, place);
}

Table::Stored Table::store(Cell cell) {
  const Stored stored{text_.size(), static_cast<uint32_t>(cell.text.size()), cell.kind};
  text_ += cell.text;
  return stored;
}

}  // namespace finetune
