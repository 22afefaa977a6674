#include "data/table.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "data/encoding.h"

namespace finetune {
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

std::vector<std::string> loose_names(std::span<const std::string> names) {
  std::vector<std::string> result;
  for (const std::string& name : names) result.push_back(loose_name(name));
  return result;
}

std::string advice_on_missing(std::string_view column, const std::vector<std::string>& names) {
  if (const auto close = nearest(column, names)) return fmt::format("Did you mean '{}'?", *close);
  for (const char* chat : {"messages", "conversations"}) {
    if (std::ranges::count(names, chat) > 0)
      return fmt::format("To train on conversations, set prompt.chat.column to {}.", chat);
  }
  return "Name one of them in the config, or add the column or the header to the file.";
}

std::vector<size_t> positions_of(const std::string& name, std::span<const std::string> names) {
  std::vector<size_t> positions;
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] == name) positions.push_back(i);
  }
  return positions;
}

}  // namespace

Table::Table(const std::vector<Column>& columns) {
  for (const Column& column : columns) {
    const auto same = std::ranges::find(columns_, column.name, &Column::name);
    if (same == columns_.end()) {
      columns_.push_back(column);
    } else {
      same->holds_lists |= column.holds_lists;
    }
  }
}

void Table::begin_file(std::string name, std::string_view unit) {
  files_.push_back({std::move(name), unit, size(), std::vector<bool>(columns_.size())});
}

size_t Table::count_known(std::span<const std::string> names) const {
  const std::vector<std::string> loose = loose_names(names);
  return std::ranges::count_if(
      columns_, [&](const Column& column) { return !positions_of(loose_name(column.name), loose).empty(); });
}

Table::Positions Table::declare(std::span<const std::string> names, int64_t place) {
  File& file = files_.back();
  for (const std::string& name : names) {
    if (file.names.size() < kNamesShown && !name.empty()) file.names.insert(name);
  }
  const std::vector<std::string> loose = loose_names(names);
  Positions positions(columns_.size());
  for (size_t column = 0; column < columns_.size(); ++column) {
    const std::string& name = columns_[column].name;
    std::vector<size_t> found = positions_of(name, names);
    if (found.empty()) found = positions_of(loose_name(name), loose);
    if (found.size() > 1) {
      throw InputError("{}: both {} and {} could be the column '{}'. Rename one of them.", where_in_current_file(place),
                       excerpt(names[found[0]]), excerpt(names[found[1]]), name);
    }
    if (found.empty()) continue;
    positions[column] = found[0];
    file.has_column[column] = true;
  }
  return positions;
}

void Table::add_row(const Positions& positions, std::span<const Cell> cells, int64_t place) {
  for (const std::optional<size_t>& position : positions) {
    const Cell cell = position && *position < cells.size() ? cells[*position] : Cell{};
    if (cell.text.size() > kMaxCellBytes) {
      throw InputError("{}: a cell holds {}, and the limit is {}. Split it over several rows.",
                       where_in_current_file(place), format_bytes(std::ssize(cell.text)), format_bytes(kMaxCellBytes));
    }
    cells_.push_back(store(cell));
  }
  places_.push_back(place);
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
    std::vector<std::string> names;
    std::vector<std::string> quoted;
    for (const std::string& name : file.names) {
      names.emplace_back(utf8_prefix(name, 200));
      quoted.push_back(excerpt(name));
    }
    throw InputError("{}: no column '{}', which {} needs. Its columns are {}{}. {}", file.name, column, user,
                     join(quoted), names.size() == kNamesShown ? " and perhaps more" : "",
                     advice_on_missing(column, names));
  }
}

Cell Table::at(int64_t row, size_t column) const {
  const Stored& stored = cells_[row * columns_.size() + column];
  return {stored.kind, std::string_view(text_).substr(stored.offset, stored.size)};
}

void Table::set(int64_t row, size_t column, Cell cell) { cells_[row * columns_.size() + column] = store(cell); }

std::string Table::where(int64_t row) const {
  const File& file = *std::prev(std::ranges::upper_bound(files_, row, {}, &File::first_row));
  return fmt::format("{}, {} {}", file.name, file.unit, places_[row]);
}

std::string Table::describe(const Rows& rows) const {
  const std::string first = where(std::ranges::min(rows));
  return rows.size() == 1 ? fmt::format("1 row ({})", first)
                          : fmt::format("{} rows (the first at {})", rows.size(), first);
}

std::string Table::where_in_current_file(int64_t place) const {
  return fmt::format("{}, {} {}", files_.back().name, files_.back().unit, place);
}

Table::Stored Table::store(Cell cell) {
  const Stored stored{text_.size(), static_cast<uint32_t>(cell.text.size()), cell.kind};
  text_ += cell.text;
  return stored;
}

std::string excerpt(std::string_view text) {
  std::string start = printable(utf8_prefix(text, 60));
  replace_all(start, "\n", "\\n");
  return fmt::format("'{}{}'", start, text.size() > 60 ? "..." : "");
}

}  // namespace finetune
