#include "data/read/records.h"

#include "data/read/table.h"

namespace finetune {

bool RecordReader::next() {
  if (at_ >= text_.size()) return false;
  line_ = next_line_++;
  cells_.clear();
  do {
    std::string& cell = cells_.emplace_back();
    open_quote() ? read_quoted(cell) : read_plain(cell);
    if (cells_.size() > kMaxColumns) fault_ = Fault::TooManyCells;
    if (fault_ != Fault::None) return false;
  } while (pass_delimiter());
  if (text_.substr(at_ - 1).starts_with("\r\n")) ++at_;
  return true;
}

bool RecordReader::at_cell_end() const {
  return at_ == text_.size() || text_[at_] == dialect_.delimiter || text_[at_] == '\n' || text_[at_] == '\r';
}

// Passes a line's end too, but then says no.
bool RecordReader::pass_delimiter() {
  if (at_ == text_.size()) return false;
  if (text_[at_++] != dialect_.delimiter) return false;
  if (at_cell_end() || text_[at_] == '"') return true;
  (text_[at_] == ' ' ? saw_space_ : saw_text_) = true;
  at_ += dialect_.spaced ? 1 : 0;
  return true;
}

void RecordReader::skip_spaces() {
  while (!at_cell_end() && text_[at_] == ' ') ++at_;
}

// People type a space after the comma, even before a quote.
bool RecordReader::open_quote() {
  if (dialect_.quotes == Dialect::Quotes::Literal) return false;
  const size_t start = at_;
  if (dialect_.delimiter != '\t') skip_spaces();
  const bool opens = at_ < text_.size() && text_[at_] == '"';
  at_ = opens ? at_ + 1 : start;
  return opens;
}

void RecordReader::read_plain(std::string& cell) {
  const size_t start = at_;
  while (!at_cell_end()) ++at_;
  cell = text_.substr(start, at_ - start);
}

void RecordReader::read_quoted(std::string& cell) {
  const char escape = dialect_.quotes == Dialect::Quotes::Backslashed ? '\\' : '"';
  for (; at_ < text_.size(); ++at_) {
    const char letter = text_[at_];
    const char following = at_ + 1 < text_.size() ? text_[at_ + 1] : '\0';
    if (letter == escape && (following == '"' || following == escape)) {
      cell += text_[++at_];
    } else if (letter == '"') {
      ++at_;
      skip_spaces();
      if (!at_cell_end()) fault_ = Fault::TextAfterQuote;
      return;
    } else {
      next_line_ += letter == '\n' ? 1 : 0;
      cell += letter;
    }
  }
  fault_ = Fault::UnclosedQuote;
}

}  // namespace finetune
