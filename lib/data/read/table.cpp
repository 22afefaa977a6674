#include "data/read/table.h"

#include <algorithm>

#include "base/error.h"
#include "base/sha256.h"
#include "base/strings.h"
#include "data/read/encoding.h"
#include "data/read/json_scanner.h"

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

std::vector<size_t> positions_of(const std::string& name, std::span<const std::string> names) {
  std::vector<size_t> positions;
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] == name) positions.push_back(i);
  }
  return positions;
}

// A name that matches as a whole, dots and all, comes before a field inside another.
std::vector<Table::Position> find_name(const std::string& column, std::span<const std::string> names,
                                       std::span<const std::string> loose) {
  for (std::vector<std::string> path : {std::vector{column}, field_path(column)}) {
    std::vector<size_t> indices = positions_of(path[0], names);
    if (indices.empty()) indices = positions_of(loose_name(path[0]), loose);
    path.erase(path.begin());
    std::vector<Table::Position> found;
    found.reserve(indices.size());
    for (const size_t index : indices) found.push_back({index, path});
    if (!found.empty()) return found;
  }
  return {};
}

std::vector<Table::Position> find_column(const Table::Column& column, std::span<const std::string> names,
                                         std::span<const std::string> loose) {
  std::vector<Table::Position> found = find_name(column.name, names, loose);
  for (size_t i = 0; found.empty() && i < column.other_names.size(); ++i)
    found = find_name(column.other_names[i], names, loose);
  return found;
}

}  // namespace

Table::Table(const std::vector<Column>& columns) {
  for (const Column& column : columns) {
    const auto same = std::ranges::find(columns_, column.name, &Column::name);
    if (same == columns_.end()) {
      columns_.push_back(column);
    } else {
      same->holds_lists |= column.holds_lists;
      if (same->other_names.empty()) same->other_names = column.other_names;
    }
  }
  for (Column& column : columns_) {  // a name that was asked for itself stands for no other
    std::erase_if(column.other_names,
                  [&](const std::string& name) { return std::ranges::count(columns_, name, &Column::name) > 0; });
  }
}

void Table::begin_file(std::string name, std::string_view unit) {
  files_.push_back({std::move(name), unit, size(), std::vector<bool>(columns_.size())});
}

size_t Table::count_known(std::span<const std::string> names) const {
  const std::vector<std::string> loose = loose_names(names);
  return std::ranges::count_if(columns_,
                               [&](const Column& column) { return !find_column(column, names, loose).empty(); });
}

bool Table::reads_inside(std::span<const std::string> names) const {
  const std::vector<std::string> loose = loose_names(names);
  return std::ranges::any_of(columns_, [&](const Column& column) {
    const std::vector<Position> found = find_column(column, names, loose);
    return !found.empty() && !found[0].field.empty();
  });
}

Table::Positions Table::declare(std::span<const std::string> names, int64_t place) {
  File& file = files_.back();
  for (const std::string& name : names) {
    if (file.names.size() < kNamesShown && !name.empty()) file.names.insert(name);
    if (names_.size() < kNamesShown && !name.empty() && std::ranges::count(names_, name) == 0) names_.push_back(name);
  }
  const std::vector<std::string> loose = loose_names(names);
  Positions positions(columns_.size());
  std::vector<bool> read(names.size());
  for (size_t column = 0; column < columns_.size(); ++column) {
    const std::string& name = columns_[column].name;
    const std::vector<Position> found = find_column(columns_[column], names, loose);
    if (found.size() > 1) {
      throw InputError("{}: both {} and {} could be the column '{}'. Rename one of them.", where_in_current_file(place),
                       excerpt(names[found[0].index]), excerpt(names[found[1].index]), name);
    }
    if (found.empty()) continue;
    positions[column] = found[0];
    read[found[0].index] = true;
    if (found[0].field.empty()) file.has_column[column] = true;  // a field shows only in the rows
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
  return describe(Tally{std::ssize(rows), std::ranges::min(rows)});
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

std::optional<bool> read_truth(std::string_view text) {
  const std::string word = ascii_lower(trim(text).substr(0, 6));
  if (word == "true" || word == "1" || word == "1.0" || word == "yes") return true;
  if (word == "false" || word == "0" || word == "0.0" || word == "no") return false;
  return std::nullopt;
}

std::string excerpt(std::string_view text) {
  std::string start = printable(utf8_prefix(text, 60));
  replace_all(start, "\n", "\\n");
  return fmt::format("'{}{}'", start, text.size() > 60 ? "..." : "");
}

}  // namespace finetune
