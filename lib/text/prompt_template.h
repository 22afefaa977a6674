#pragma once

#include <algorithm>

#include "text/tokenizer.h"

namespace finetune {

// Ludwig's prompt.template: Python's str.format over a row's columns, with {__task__} and {__sample__}.
class PromptTemplate {
 public:
  // With neither a text nor a task, the prompt is the input column unchanged. A malformed text is a ConfigError.
  // `no_input_text` uses a subset of `text`'s columns, and is used for rows in which all other columns are empty.
  PromptTemplate(const std::optional<std::string>& text, const std::optional<std::string>& task,
                 const std::string& input_column, const std::optional<std::string>& no_input_text = {});

  // The columns that the template reads, each once.
  const std::vector<std::string>& columns() const { return columns_; }
  // The columns that remain when `no_input_text` applies.
  const std::vector<std::string>& needed_columns() const { return no_input_ ? no_input_->columns_ : columns_; }
  // `cells` is in the order of columns(). Text where a number is formatted is an InputError.
  // `places` gets the bytes that each field fills.
  std::string render(std::span<const std::string_view> cells, std::vector<Span>* places = nullptr) const;
  // A Jinja expression for the same text, with `cell` as the column. Empty with several columns or a number format.
  std::optional<std::string> as_jinja(std::string_view cell) const;
  // Whether any cell is escaped or formatted as a number.
  bool rewrites_cells() const { return std::ranges::count(fields_, Style::Plain, &Field::style) < std::ssize(fields_); }

 private:
  enum class Style { Plain, Number, Escaped };
  struct Field {
    std::string text_before;
    size_t column;
    Style style;
    std::string number_format;
  };

  void parse(std::string_view text, const std::optional<std::string>& task, const std::string& input_column);
  void add_field(const std::string& column, Style style, std::string_view number_format = {});

  std::vector<std::string> columns_;
  std::vector<Field> fields_;
  std::string text_after_;
  std::shared_ptr<const PromptTemplate> no_input_;
};

// The inside of the string that Python's json.dumps writes: ASCII only.
std::string escape_as_ascii_json(std::string_view text);

}  // namespace finetune
