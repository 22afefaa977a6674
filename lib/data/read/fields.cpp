#include "data/read/fields.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/strings.h"
#include "data/read/json_scanner.h"

namespace finetune {
namespace {

// From the value that `scanner` is at to one of its members or items.
std::optional<JsonScanner> step_into(JsonScanner scanner, const std::string& step) {
  std::vector<JsonScanner> found;
  int64_t index = -1;  // of repeated keys, the last
  const auto pass = [&](bool counts) {
    if (counts) found.push_back(scanner);
    scanner.skip_value();
  };
  const char* end = step.data() + step.size();
  if (scanner.peek() == '{') {
    scanner.each_member([&](const std::string& key) { pass(key == step); });
  } else if (scanner.peek() == '[' && std::from_chars(step.data(), end, index).ptr == end) {
    scanner.each_item([&] { pass(true); });
  }
  if (index < 0) index += std::ssize(found);
  return index >= 0 && index < std::ssize(found) ? std::optional(found[index]) : std::nullopt;
}

}  // namespace

std::vector<std::string> field_path(std::string_view name) {
  std::string dotted(name);
  std::erase(dotted, ']');
  std::ranges::replace(dotted, '[', '.');
  std::vector<std::string> path = split(dotted, '.');
  return std::ranges::count(path, "") > 0 ? std::vector{std::string(name)} : path;
}

Cell field_of(Cell cell, std::span<const std::string> path, std::string& text) try {
  std::optional<JsonScanner> scanner = JsonScanner(cell.text, "");
  for (const std::string& step : path) {
    scanner = step_into(*scanner, step);
    if (!scanner) return {};
  }
  const Cell::Kind kind = scanner->read_cell(text);
  return {kind, text};
} catch (const InputError&) {
  return {};  // text that only starts as JSON does
}

}  // namespace finetune
