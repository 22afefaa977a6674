#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace finetune {

struct Dialect {
  enum class Quotes { Doubled, Backslashed, Literal };  // how a quote inside a cell is written
  char delimiter = ',';
  Quotes quotes = Quotes::Doubled;
  bool spaced = false;  // a space follows each delimiter, and is no part of the cell
};

// Splits delimited text into records: RFC 4180, with any line end.
class RecordReader {
 public:
  enum class Fault { None, UnclosedQuote, TextAfterQuote, TooManyCells };

  RecordReader(std::string_view text, Dialect dialect, int64_t first_line)
      : text_(text), dialect_(dialect), next_line_(first_line) {}

  // False at the end of the text, and at a fault.
  bool next();
  const std::vector<std::string>& cells() const { return cells_; }
  int64_t line() const { return line_; }  // where the record starts
  // Whether, so far, a space has followed some delimiter, and only spaces or quotes have followed the others.
  bool looks_spaced() const { return saw_space_ && !saw_text_; }
  Fault fault() const { return fault_; }

 private:
  bool at_cell_end() const;
  bool pass_delimiter();
  void skip_spaces();
  bool open_quote();
  void read_plain(std::string& cell);
  void read_quoted(std::string& cell);

  std::string_view text_;
  Dialect dialect_;
  size_t at_ = 0;
  int64_t next_line_;
  int64_t line_ = 0;
  std::vector<std::string> cells_;
  bool saw_space_ = false;
  bool saw_text_ = false;
  Fault fault_ = Fault::None;
};

}  // namespace finetune
