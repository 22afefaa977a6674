#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/strings.h"
#include "data/read/readers.h"
#include "data/read/records.h"

namespace finetune {
namespace {

using Fault = RecordReader::Fault;
using Quotes = Dialect::Quotes;

constexpr int64_t kLastHeaderLine = 100;
constexpr size_t kMaxHeaderBytes = 1 << 20;

// Where the table starts, and how it is written.
struct Layout {
  std::string_view text;  // from the header on
  int64_t line;
  Dialect dialect;

  RecordReader records() const { return {text, dialect, line}; }
};

struct Problem {
  Fault fault;
  std::string message;
};

// The cells up to the last that holds something.
size_t filled_width(const std::vector<std::string>& cells) {
  size_t width = cells.size();
  while (width > 0 && trim(cells[width - 1]).empty()) --width;
  return width;
}

std::string_view after_line(std::string_view text) {
  const size_t end = text.find('\n');
  return end == std::string_view::npos ? std::string_view() : text.substr(end + 1);
}

// Excel's "sep=;" on the first line.
std::optional<char> stated_delimiter(std::string_view text) {
  if (text.starts_with('"')) text.remove_prefix(1);
  if (text.size() < 5 || ascii_lower(text.substr(0, 4)) != "sep=") return std::nullopt;
  const char delimiter = text[4];
  const bool usable = delimiter == '\t' || (delimiter >= ' ' && delimiter <= '~' && delimiter != '"');
  return usable ? std::optional(delimiter) : std::nullopt;
}

// With no known name anywhere, the first line of several cells stands in, so that the error can list its names.
Layout find_header(std::string_view text, const Table& table) {
  const std::optional<char> stated = stated_delimiter(text);
  const std::string delimiters = stated ? std::string(1, *stated) : ",\t;|";
  Layout start{stated ? after_line(text) : text, stated ? 2 : 1};
  Layout best = start;
  std::pair<size_t, size_t> best_score;
  for (; !start.text.empty() && start.line <= kLastHeaderLine; start.text = after_line(start.text), ++start.line) {
    for (const char delimiter : delimiters) {
      RecordReader records(start.text.substr(0, kMaxHeaderBytes), {delimiter}, start.line);
      // A header that is too wide is refused once chosen. Passed over, it would be read as one column.
      if (!records.next() && records.fault() != Fault::TooManyCells) continue;
      const size_t known = table.count_known(records.cells());
      const std::pair score(known, std::min<size_t>(filled_width(records.cells()), 2));
      if (score > best_score && (known == 0 || known > best_score.first)) {
        best_score = score;
        best = {start.text, start.line, {delimiter}};
      }
    }
    if (best_score.first > 0 && best_score.second > 1) break;  // a later line may be inside a cell
  }
  return best;
}

std::string explain(Fault fault) {
  if (fault == Fault::TooManyCells) return fmt::format("more than {} columns. Keep only those in use.", kMaxColumns);
  if (fault == Fault::UnclosedQuote) return "a quote opens a cell and never closes. Close it, or fetch the whole file.";
  return "text follows a cell's closing quote. Write a quote inside a quoted cell twice (\"\").";
}

std::optional<Problem> first_problem(const Layout& layout) {
  RecordReader records = layout.records();
  const size_t width = records.next() ? records.cells().size() : 0;
  const size_t named = filled_width(records.cells());
  const std::string first_name(width > 0 ? trim(records.cells()[0]) : "");  // a repeated header is no row
  const auto misfit = [&] {
    return Problem{Fault::None,
                   fmt::format("line {}: {} cells, but the header on line {} has {}. Give each row every column, and "
                               "quote cells that hold a line break or the delimiter {}.",
                               records.line(), records.cells().size(), layout.line, named,
                               excerpt({&layout.dialect.delimiter, 1}))};
  };
  // Some programs end every row with a delimiter. In only some rows, it may be one that a cell should have quoted.
  std::optional<Problem> widest;
  size_t most = width;
  size_t fewest = SIZE_MAX;
  while (records.fault() == Fault::None && records.next()) {
    const size_t filled = filled_width(records.cells());
    const size_t cells = records.cells().size();
    if (filled == 0) continue;
    if (filled > width || cells < named) return misfit();
    if (cells > most) widest = misfit();
    most = std::max(most, cells);
    if (cells != width || trim(records.cells()[0]) != first_name) fewest = std::min(fewest, cells);
    if (widest && fewest < most) return widest;
  }
  if (records.fault() == Fault::None) return std::nullopt;
  return Problem{records.fault(), fmt::format("line {}: {}", records.line(), explain(records.fault()))};
}

// Another way of quoting is accepted only if the standard one fails and the whole file fits it.
void settle_quotes(Layout& layout, const std::string& file, Notices& notices) {
  const std::optional<Problem> problem = first_problem(layout);
  if (!problem) return;
  const auto fits = [&](Quotes quotes) {
    layout.dialect.quotes = quotes;
    return !first_problem(layout);
  };
  if (layout.text.find("\\\"") != std::string_view::npos && fits(Quotes::Backslashed)) {
    notices.note("{}: reading \\\" inside quotes as a quote, since the file is not standard CSV.", file);
  } else if (layout.dialect.delimiter == '\t' && problem->fault == Fault::TextAfterQuote && fits(Quotes::Literal)) {
    notices.note("{}: reading quotes as part of the text, since they do not enclose whole cells.", file);
  } else {
    throw InputError("{}, {}", file, problem->message);
  }
}

// "a, b" in the header and in every row, as people type it.
bool is_spaced(const Layout& layout) {
  RecordReader records = layout.records();
  if (!records.next() || filled_width(records.cells()) < 2) return false;
  while (records.looks_spaced()) {
    if (!records.next()) return true;
  }
  return false;
}

// Of the delimiters in one line of a cell. In prose, a comma comes before a space or ends the line.
std::optional<size_t> count_delimiters(std::string_view line, const Dialect& dialect) {
  const char delimiter = dialect.delimiter;
  const bool spaced = !dialect.spaced && line.find(std::string{delimiter, ' '}) != std::string_view::npos;
  if (delimiter != '\t' && (spaced || trim(line).ends_with(delimiter))) return std::nullopt;
  return std::ranges::count(line, delimiter);
}

// Whether a quoted cell's lines would each be a whole row, were its two quotes text. A cell with a doubled quote
// in it, or with no text beside one of its own two, was quoted on purpose.
bool holds_rows(const std::string& cell, size_t column, size_t columns, const Dialect& dialect) {
  const std::string ends = {dialect.delimiter, '\n'};
  if (cell.find('"') != std::string::npos || cell.find_first_of(ends) == 0 ||
      cell.find_last_of(ends) + 1 == cell.size()) {
    return false;
  }
  const std::vector<std::string> lines = split(cell, '\n');
  for (size_t index = 0; index < lines.size(); ++index) {
    const size_t first = index == 0 ? column : 0;
    const size_t last = index + 1 == lines.size() ? column : columns - 1;
    const bool blank = index > 0 && index + 1 < lines.size() && trim(lines[index]).empty();
    if (!blank && count_delimiters(lines[index], dialect) != last - first) return false;
  }
  return columns > 1;
}

// A stray quote opens a cell that runs to the next quote, and such a file is still valid CSV. Where many cells have
// several lines, a few look like rows by chance; and there a stray quote would run into one of them, which is a fault.
void refuse_swallowed_rows(const Layout& layout, const std::string& file) {
  constexpr int64_t kCellsPerChance = 10;
  if (layout.text.find('"') == std::string_view::npos) return;
  std::vector<int64_t> suspects;  // their lines
  int64_t others = 0;
  for (RecordReader records = layout.records(); records.next();) {
    const std::vector<std::string>& cells = records.cells();
    for (size_t column = 0; column < cells.size(); ++column) {
      if (cells[column].find('\n') == std::string::npos) continue;
      if (holds_rows(cells[column], column, cells.size(), layout.dialect)) {
        suspects.push_back(records.line());
      } else {
        ++others;
      }
    }
  }
  if (suspects.empty() || others >= kCellsPerChance * std::ssize(suspects)) return;
  throw InputError(
      "{}, line {}: a quote opens a cell that swallows the rows below it. If the quote is text, put its cell in quotes "
      "and write that quote twice (\"\"). If those lines are one cell, save the data as JSON Lines.",
      file, suspects[0]);
}

void add_rows(const Layout& layout, const std::string& file, Table& table, Notices& notices) {
  RecordReader records = layout.records();
  records.next();
  const std::vector<std::string> header = records.cells();
  const Table::Positions positions = table.declare(header, layout.line);
  std::vector<Cell> cells;
  int64_t repeated_headers = 0;
  while (records.next()) {
    if (filled_width(records.cells()) == 0) continue;
    if (records.cells() == header) {
      ++repeated_headers;
      continue;
    }
    cells.clear();
    for (const std::string& text : records.cells()) {
      cells.push_back({text.empty() ? Cell::Kind::Missing : Cell::Kind::Text, text});
    }
    table.add_row(positions, cells, records.line());
  }
  if (repeated_headers > 0) notices.note("{}: skipped lines that repeat the header: {}.", file, repeated_headers);
}

}  // namespace

void read_delimited(std::string_view text, const std::string& file, Table& table, Notices& notices) {
  table.begin_file(file, "line");
  Layout layout = find_header(text, table);
  if (trim(layout.text).empty()) return;
  if (RecordReader header = layout.records(); header.next() && table.count_known(header.cells()) == 0) {
    table.declare(header.cells(), layout.line);  // the missing columns explain more than any malformed row would
    if (filled_width(header.cells()) > 0) return;
  }
  settle_quotes(layout, file, notices);
  layout.dialect.spaced = is_spaced(layout);
  if (layout.dialect.spaced) notices.note("{}: a space follows every delimiter, so it is not read as text.", file);
  if (layout.line > (stated_delimiter(text) ? 2 : 1)) {
    notices.note("{}: the header is on line {}; what is above it is skipped.", file, layout.line);
  }
  refuse_swallowed_rows(layout, file);
  add_rows(layout, file, table, notices);
}

}  // namespace finetune
