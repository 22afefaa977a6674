#pragma once

#include <functional>
#include <span>
#include <vector>

#include "data/read/table.h"

namespace finetune {

// Walks JSON text. Unlike a JSON library it keeps numbers as they are spelled, knows its line, and takes the NaN
// that Python writes for a missing value. A fault is an InputError that names the file and the line.
class JsonScanner {
 public:
  JsonScanner(std::string_view text, std::string_view file) : text_(text), file_(file) {}

  // The next character that is not a space; zero at the end.
  char peek();
  bool take(char wanted);
  int64_t line() const { return line_; }
  [[noreturn]] void fail(std::string_view expected) const;

  // The callback must read one value.
  void each_item(const std::function<void()>& read_item) { each_between('[', ']', read_item); }
  void each_member(const std::function<void(std::string& key)>& read_member);

  // A string's text, or any other value as JSON on one line, spaced as Python writes it.
  Cell::Kind read_cell(std::string& text);
  void skip_value() {
    std::string unused;
    read_cell(unused);
  }

 private:
  void each_between(char open, char close, const std::function<void()>& read_part);
  void append_value(std::string& json);
  void read_string(std::string& text);
  void append_escaped(std::string& text);
  char32_t read_hex();
  std::string_view read_word();

  std::string_view text_;
  std::string_view file_;
  size_t at_ = 0;
  int64_t line_ = 1;
  int depth_ = 0;
};

void append_json_string(std::string& json, std::string_view text);

// Splits a name such as meta.question, answers.text[0] or turns[-1][content] into the column's name, and then the keys
// and indices of a field inside its cells. A name with no field gives one part.
std::vector<std::string> field_path(std::string_view name);

// The field at `path` inside the cell, or a missing cell. `text` owns the result's text.
Cell field_of(Cell cell, std::span<const std::string> path, std::string& text);

}  // namespace finetune
