#pragma once

#include <optional>
#include <string>

#include "text/jinja/value.h"

// Values as text, exactly as Python writes them.
namespace finetune::jinja {

// Appends within the limit on texts, and charges for it.
void append(std::string& text, std::string_view more);

std::string to_text(const Value& value);  // str()

struct JsonStyle {
  std::optional<std::string> indent;  // without it, one line
  std::string item_separator;
  std::string key_separator;
  bool ensure_ascii;
  bool sort_keys;
};

std::string to_json(const Value& value, const JsonStyle& style);  // json.dumps()

}  // namespace finetune::jinja
