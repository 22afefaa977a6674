#include "base/error.h"
#include "base/strings.h"
#include "data/lists.h"
#include "data/read/readers.h"

namespace finetune {
namespace {

enum class Quotes { Doubled, Backslashed, Literal };  // how a quote inside a cell is written
enum class Fault { None, UnclosedQuote, TextAfterQuote, TooManyCells };

constexpr int64_t kLastHeaderLine = 100;
constexpr size_t kMaxHeaderBytes = 1 << 20;

// Where the table starts, and how it is written.
struct Layout {
  std::string_view text;  // from the header on
  int64_t line;           // of the header
  char delimiter = ',';
  Quotes quotes = Quotes::Doubled;
  bool spaced = false;  // a space follows each delimiter, and is no part of the cell
};

// Splits delimited text into records: RFC 4180, with any line end.
class RecordReader {
 public:
  explicit RecordReader(const Layout& layout) : layout_(layout), text_(layout.text), next_line_(layout.line) {}

  // False at the end of the text, and at a fault.
  bool next() {
    if (at_ >= text_.size()) return false;
    line = next_line_++;
    cells.clear();
    do {
      cells.push_back(open_quote() ? read_quoted() : read_plain());
      if (cells.size() > kMaxColumns) fault = Fault::TooManyCells;
      if (fault != Fault::None) return false;
    } while (pass_delimiter());
    if (text_.substr(at_ - 1).starts_with("\r\n")) ++at_;
    return true;
  }

  // Whether, so far, a space has followed some delimiter, and only spaces or quotes have followed the others.
  bool looks_spaced() const { return saw_space_ && !saw_text_; }

  std::vector<std::string> cells;  // of the current record
  int64_t line = 0;                // where that record starts
  Fault fault = Fault::None;

 private:
  bool at_cell_end() const {
    return at_ == text_.size() || text_[at_] == layout_.delimiter || text_[at_] == '\n' || text_[at_] == '\r';
  }

  // Moves past the character that ends a cell. False if that character ends the record.
  bool pass_delimiter() {
    if (at_ == text_.size()) return false;
    if (text_[at_++] != layout_.delimiter) return false;
    if (at_cell_end() || text_[at_] == '"') return true;
    (text_[at_] == ' ' ? saw_space_ : saw_text_) = true;
    at_ += layout_.spaced ? 1 : 0;
    return true;
  }

  void skip_spaces() {
    while (!at_cell_end() && text_[at_] == ' ') ++at_;
  }

  // People type a space after the comma, even before a quote.
  bool open_quote() {
    if (layout_.quotes == Quotes::Literal) return false;
    const size_t start = at_;
    if (layout_.delimiter != '\t') skip_spaces();
    const bool opens = at_ < text_.size() && text_[at_] == '"';
    at_ = opens ? at_ + 1 : start;
    return opens;
  }

  std::string read_plain() {
    const size_t start = at_;
    while (!at_cell_end()) ++at_;
    return std::string(text_.substr(start, at_ - start));
  }

  std::string read_quoted() {
    const char escape = layout_.quotes == Quotes::Backslashed ? '\\' : '"';
    std::string cell;
    for (; at_ < text_.size(); ++at_) {
      const char letter = text_[at_];
      const char following = at_ + 1 < text_.size() ? text_[at_ + 1] : '\0';
      if (letter == escape && (following == '"' || following == escape)) {
        cell += text_[++at_];
      } else if (letter == '"') {
        ++at_;
        skip_spaces();
        if (!at_cell_end()) fault = Fault::TextAfterQuote;
        return cell;
      } else {
        next_line_ += letter == '\n' ? 1 : 0;
        cell += letter;
      }
    }
    fault = Fault::UnclosedQuote;
    return cell;
  }

  Layout layout_;
  std::string_view text_;
  size_t at_ = 0;
  int64_t next_line_;
  bool saw_space_ = false;
  bool saw_text_ = false;
};

struct Problem {
  Fault fault;
  std::string message;
};

// The number of cells, not counting blank ones at the end.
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

// If no line names a requested column, the first line of several cells is taken, so that the error can list its names.
Layout find_header(std::string_view text, const Table& table) {
  const std::optional<char> stated = stated_delimiter(text);
  const std::string delimiters = stated ? std::string(1, *stated) : ",\t;|";
  Layout start{stated ? after_line(text) : text, stated ? 2 : 1};
  Layout best = start;
  std::pair<size_t, size_t> best_score;
  for (; !start.text.empty() && start.line <= kLastHeaderLine; start.text = after_line(start.text), ++start.line) {
    for (const char delimiter : delimiters) {
      RecordReader records({start.text.substr(0, kMaxHeaderBytes), start.line, delimiter});
      // A header with too many cells stays a candidate, to be refused later. Else it would be read as one column.
      if (!records.next() && records.fault != Fault::TooManyCells) continue;
      const size_t known = table.count_known(records.cells);
      const std::pair score(known, std::min<size_t>(filled_width(records.cells), 2));
      if (score > best_score && (known == 0 || known > best_score.first)) {
        best_score = score;
        best = {start.text, start.line, delimiter};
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
  RecordReader records(layout);
  const size_t width = records.next() ? records.cells.size() : 0;
  const size_t named = filled_width(records.cells);
  const std::string first_name(width > 0 ? trim(records.cells[0]) : "");  // a repeated header is no row
  const auto misfit = [&] {
    return Problem{
        Fault::None,
        fmt::format("line {}: {} cells, but the header on line {} has {}. Give each row every column, and "
                    "quote cells that hold a line break or the delimiter {}.",
                    records.line, records.cells.size(), layout.line, named, excerpt({&layout.delimiter, 1}))};
  };
  // A trailing delimiter is accepted if every row has one. In only some rows, it may be text that lacks its quotes.
  std::optional<Problem> widest;
  size_t most = width;
  size_t fewest = SIZE_MAX;
  while (records.fault == Fault::None && records.next()) {
    const size_t filled = filled_width(records.cells);
    const size_t cells = records.cells.size();
    if (filled == 0) continue;
    if (filled > width || cells < named) return misfit();
    if (cells > most) widest = misfit();
    most = std::max(most, cells);
    if (cells != width || trim(records.cells[0]) != first_name) fewest = std::min(fewest, cells);
    if (widest && fewest < most) return widest;
  }
  if (records.fault == Fault::None) return std::nullopt;
  return Problem{records.fault, fmt::format("line {}: {}", records.line, explain(records.fault))};
}

// A non-standard way of quoting is accepted only if RFC 4180 fails and the whole file fits the other way.
void settle_quotes(Layout& layout, const std::string& file, Notices& notices) {
  const std::optional<Problem> problem = first_problem(layout);
  if (!problem) return;
  const auto fits = [&](Quotes quotes) {
    layout.quotes = quotes;
    return !first_problem(layout);
  };
  if (layout.text.find("\\\"") != std::string_view::npos && fits(Quotes::Backslashed)) {
    notices.note("{}: reading \\\" inside quotes as a quote, since the file is not standard CSV.", file);
  } else if (layout.delimiter == '\t' && problem->fault == Fault::TextAfterQuote && fits(Quotes::Literal)) {
    notices.note("{}: reading quotes as part of the text, since they do not enclose whole cells.", file);
  } else {
    throw InputError("{}, {}", file, problem->message);
  }
}

// "a, b" in the header and in every row, as people type it.
bool is_spaced(const Layout& layout) {
  RecordReader records(layout);
  if (!records.next() || filled_width(records.cells) < 2) return false;
  while (records.looks_spaced()) {
    if (!records.next()) return true;
  }
  return false;
}

// Counts the delimiters in one line of a cell. No value for prose, where a comma comes before a space or ends the line.
std::optional<size_t> count_delimiters(std::string_view line, const Layout& layout) {
  const char delimiter = layout.delimiter;
  const bool spaced = !layout.spaced && line.find(std::string{delimiter, ' '}) != std::string_view::npos;
  if (delimiter != '\t' && (spaced || trim(line).ends_with(delimiter))) return std::nullopt;
  return std::ranges::count(line, delimiter);
}

// Whether a quoted cell's lines would each be a whole row, were its two quotes text. A cell with a doubled quote
// in it, or with no text beside one of its own two, was quoted on purpose.
bool holds_rows(const std::string& cell, size_t column, size_t columns, const Layout& layout) {
  const std::string ends = {layout.delimiter, '\n'};
  if (cell.find('"') != std::string::npos || cell.find_first_of(ends) == 0 ||
      cell.find_last_of(ends) + 1 == cell.size()) {
    return false;
  }
  const std::vector<std::string> lines = split(cell, '\n');
  for (size_t index = 0; index < lines.size(); ++index) {
    const size_t first = index == 0 ? column : 0;
    const size_t last = index + 1 == lines.size() ? column : columns - 1;
    const bool blank = index > 0 && index + 1 < lines.size() && trim(lines[index]).empty();
    if (!blank && count_delimiters(lines[index], layout) != last - first) return false;
  }
  return columns > 1;
}

// A stray quote opens a cell that runs to the next quote, and such a file is still valid CSV. The file is accepted if
// many other cells have several lines: a few of those look like rows by chance, and a stray quote would have run into
// one of them and caused a fault.
void refuse_swallowed_rows(const Layout& layout, const std::string& file) {
  constexpr int64_t kCellsPerChance = 10;
  if (layout.text.find('"') == std::string_view::npos) return;
  std::vector<int64_t> suspects;  // their lines
  int64_t multiline_cells = 0;
  for (RecordReader records(layout); records.next();) {
    const std::vector<std::string>& cells = records.cells;
    for (size_t column = 0; column < cells.size(); ++column) {
      if (cells[column].find('\n') == std::string::npos) continue;
      ++multiline_cells;
      if (holds_rows(cells[column], column, cells.size(), layout)) suspects.push_back(records.line);
    }
  }
  const int64_t others = multiline_cells - std::ssize(suspects);
  if (suspects.empty() || others >= kCellsPerChance * std::ssize(suspects)) return;
  throw InputError(
      "{}, line {}: a quote opens a cell that swallows the rows below it. If the quote is text, put its cell in quotes "
      "and write that quote twice (\"\"). If those lines are one cell, save the data as JSON Lines.",
      file, suspects[0]);
}

void add_rows(const Layout& layout, const std::string& file, Table& table, Notices& notices) {
  RecordReader records(layout);
  records.next();
  const std::vector<std::string> header = records.cells;
  const Table::Positions positions = table.declare(header, layout.line);
  const auto to_cell = [](const std::string& text) {
    return Cell{text.empty() ? Cell::Kind::Missing : Cell::Kind::Text, text};
  };
  int64_t repeated_headers = 0;
  while (records.next()) {
    if (filled_width(records.cells) == 0) continue;
    if (records.cells == header) {
      ++repeated_headers;
    } else {
      table.add_row(positions, transformed(records.cells, to_cell), records.line);
    }
  }
  if (repeated_headers > 0) notices.note("{}: skipped lines that repeat the header: {}.", file, repeated_headers);
}

}  // namespace

void read_delimited(std::string_view text, const std::string& file, Table& table, Notices& notices) {
  table.begin_file(file, "line");
  Layout layout = find_header(text, table);
  if (trim(layout.text).empty()) return;
  if (RecordReader header(layout); header.next() && table.count_known(header.cells) == 0) {
    table.declare(header.cells, layout.line);  // the missing columns explain more than any malformed row would
    if (filled_width(header.cells) > 0) return;
  }
  settle_quotes(layout, file, notices);
  layout.spaced = is_spaced(layout);
  if (layout.spaced) notices.note("{}: a space follows every delimiter, so the space is not read as text.", file);
  if (layout.line > (stated_delimiter(text) ? 2 : 1))
    notices.note("{}: the header is on line {}; what is above it is skipped.", file, layout.line);
  refuse_swallowed_rows(layout, file);
  add_rows(layout, file, table, notices);
}

}  // namespace finetune
