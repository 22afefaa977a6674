#include "dist/launch/environment.h"

#include <charconv>

#include "base/error.h"
#include "base/strings.h"

namespace finetune {

int parse_integer(std::string_view text, std::string_view source) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) {
    throw ConfigError("{} must be a whole number, not '{}'.", source, text);
  }
  return value;
}

std::optional<int> integer_variable(const char* name) {
  const auto text = environment(name);
  if (!text) return std::nullopt;
  return parse_integer(*text, fmt::format("the variable {}", name));
}

}  // namespace finetune
