#include "text/prompt_template.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"

namespace finetune {
namespace {

constexpr std::string_view kTaskTemplate =
    "SAMPLE INPUT: {__sample__}\n\nUSER: Complete the following task: {__task__}\n\nASSISTANT:\n";
constexpr std::string_view kDigits = "0123456789";

// fmt reads Python's number formats except the thousands separator, which is added here for formats without a width.
std::string format_number(double number, std::string format) {
  const size_t comma = format.starts_with("+,") ? 1 : 0;
  const bool grouped = format[comma] == ',';
  if (grouped) format.erase(comma, 1);
  std::string text = fmt::format(fmt::runtime(fmt::format("{{:{}}}", format)), number);
  const size_t first = text.find_first_of(kDigits);
  if (!grouped || first == std::string::npos) return text;
  for (size_t end = std::min(text.find('.'), text.size()); end > first + 3; end -= 3) text.insert(end - 3, 1, ',');
  return text;
}

bool is_number_format(std::string_view format) {
  size_t digits = 0;
  for (const char letter : format) {
    digits = kDigits.find(letter) == std::string_view::npos ? 0 : digits + 1;
    if (digits > 3) return false;
  }
  try {
    return format.ends_with('f') && !format_number(1, std::string(format)).empty();
  } catch (const fmt::format_error&) {
    return false;
  }
}

double parse_number(std::string_view cell, const std::string& column) {
  std::string_view text = trim(cell);
  if (text.starts_with('+')) text.remove_prefix(1);
  if (const auto number = spelled_number<double>(text)) return *number;
  throw InputError("prompt.template formats '{}' as a number, but the cell is '{}'. Correct it, or write {{{}}}.",
                   column, utf8_prefix(cell, 60), column);
}

}  // namespace

PromptTemplate::PromptTemplate(const std::optional<std::string>& text, const std::optional<std::string>& task,
                               const std::string& input_column, const std::optional<std::string>& no_input_text) {
  if (no_input_text) no_input_ = std::make_shared<PromptTemplate>(no_input_text, task, input_column);
  if (text || task) {
    parse(text ? *text : kTaskTemplate, task, input_column);
  } else {
    add_field(input_column, Style::Plain);
  }
}

void PromptTemplate::parse(std::string_view text, const std::optional<std::string>& task,
                           const std::string& input_column) {
  while (!text.empty()) {
    const bool doubled = text.starts_with("{{") || text.starts_with("}}");
    if (doubled || (text[0] != '{' && text[0] != '}')) {
      text_after_ += text[0];
      text.remove_prefix(doubled ? 2 : 1);
      continue;
    }
    const size_t end = text.find_first_of("{}", 1);
    if (text[0] == '}' || end == std::string_view::npos || text[end] == '{') {
      throw ConfigError("prompt.template: a brace has no partner at '{}'. Write a literal brace twice.",
                        utf8_prefix(text, 30));
    }
    const std::string_view field = text.substr(1, end - 1);
    const std::string name(field.substr(0, field.find(':')));
    const std::string_view format = field.substr(std::min(name.size() + 1, field.size()));
    if (name.empty() || (!format.empty() && !is_number_format(format))) {
      throw ConfigError(
          "prompt.template: {{{}}} is neither {{column}} nor a number such as {{column:.2f}}. "
          "Write a literal brace twice.",
          field);
    }
    if (name == "__task__") {
      if (!task) throw ConfigError("prompt.template uses {{__task__}}. Set prompt.task.");
      text_after_ += *task;
    } else if (name == "__sample__") {
      add_field(input_column, Style::Escaped);
    } else {
      add_field(name, format.empty() ? Style::Plain : Style::Number, format);
    }
    text.remove_prefix(end + 1);
  }
}

void PromptTemplate::add_field(const std::string& column, Style style, std::string_view number_format) {
  const size_t index = std::ranges::find(columns_, column) - columns_.begin();
  if (index == columns_.size()) columns_.push_back(column);
  fields_.push_back({std::exchange(text_after_, {}), index, style, std::string(number_format)});
}

std::string PromptTemplate::render(std::span<const std::string_view> cells, std::vector<Span>* places) const {
  ensure(cells.size() == columns_.size(), "a template gets a cell for each column");
  if (no_input_) {
    const std::vector<std::string>& kept = needed_columns();
    std::vector<std::string_view> fewer(kept.size());
    bool has_input = false;
    for (size_t i = 0; i < cells.size(); ++i) {
      const size_t place = std::ranges::find(kept, columns_[i]) - kept.begin();
      if (place < kept.size()) fewer[place] = cells[i];
      has_input |= place == kept.size() && !cells[i].empty();
    }
    if (!has_input) return no_input_->render(fewer, places);
  }
  std::string prompt;
  for (const Field& field : fields_) {
    const std::string_view cell = cells[field.column];
    prompt += field.text_before;
    const size_t begin = prompt.size();
    if (field.style == Style::Plain) {
      prompt += cell;
    } else if (field.style == Style::Escaped) {
      prompt += escape_as_ascii_json(cell);
    } else if (!cell.empty()) {
      prompt += format_number(parse_number(cell, columns_[field.column]), field.number_format);
    }
    if (places != nullptr) places->push_back({begin, prompt.size()});
  }
  return prompt + text_after_;
}

std::optional<std::string> PromptTemplate::as_jinja(std::string_view cell) const {
  if (columns_.size() > 1 || std::ranges::count(fields_, Style::Number, &Field::style) > 0) return std::nullopt;
  std::vector<std::string> parts;
  for (const Field& field : fields_) {
    if (!field.text_before.empty()) parts.push_back(dump_json(field.text_before));
    parts.push_back(field.style == Style::Plain ? std::string(cell)
                                                : fmt::format("({} | tojson(ensure_ascii=true))[1:-1]", cell));
  }
  if (!text_after_.empty() || parts.empty()) parts.push_back(dump_json(text_after_));
  return join(parts, " + ");
}

std::string escape_as_ascii_json(std::string_view text) {
  const std::string quoted = Json(text).dump(-1, ' ', true, Json::error_handler_t::replace);
  return quoted.substr(1, quoted.size() - 2);
}

}  // namespace finetune
