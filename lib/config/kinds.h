#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/json.h"
#include "base/strings.h"
#include "config/config.h"
#include "config/node.h"

namespace finetune {

// The values that a setting takes: how they are described, read and written.
template <typename T>
struct Kind {
  std::string description;
  // No value: it does not fit the description. A ConfigError says more than that.
  std::function<std::optional<T>(const Node&)> read;
  std::function<OrderedJson(const T&)> write = [](const T& value) { return OrderedJson(value); };
};

template <typename T>
using Names = std::vector<std::pair<std::string, T>>;

namespace kinds {

constexpr int64_t kLargestCount = std::numeric_limits<int32_t>::max();  // so that a product of two cannot overflow

// The end of a range of numbers.
struct Bound {
  double value;
  bool included;
};
constexpr Bound from(double value) { return {value, true}; }
constexpr Bound above(double value) { return {value, false}; }
constexpr Bound up_to(double value) { return {value, true}; }
constexpr Bound below(double value) { return {value, false}; }

Kind<bool> boolean();
Kind<int64_t> integer(int64_t lowest, int64_t highest = kLargestCount);
Kind<double> number(Bound lowest, std::optional<Bound> highest = {});
Kind<int64_t> byte_size();
Kind<std::string> text();
Kind<std::string> name();       // text that is not empty
Kind<std::string> variables();  // any map, as JSON; empty for null

// These give absolute paths. `folder` is the config file's.
Kind<std::string> file_path(const fs::path& folder);
Kind<Paths> file_paths(const fs::path& folder);
Kind<std::string> folder_or_hub_id(const fs::path& folder);
Kind<std::string> model_name(const fs::path& folder);  // or one of Ludwig's presets

Kind<std::vector<std::string>> target_modules();
Kind<std::vector<std::string>> saved_modules();
Kind<ModulePatterns> module_patterns(const Kind<double>& values);
Kind<ModulePatterns> module_patterns(const Kind<int64_t>& values);
Kind<std::vector<std::array<int64_t, 2>>> device_map();
Kind<std::vector<std::optional<int64_t>>> device_memory();

// Unquoted scalars become numbers and booleans where they spell those.
OrderedJson to_json(const Node& node);

// Whether the node is that word, in any case. "null" also stands for YAML's null and Python's None.
bool is_word(const Node& node, std::string_view word);
// Throws a ConfigError if the node is one of these choices of Ludwig's.
void refuse_unsupported(const Node& node, const std::vector<std::string>& unsupported, const std::string& description);

// One of some names. A name with the value of an earlier one is another spelling of it, and is not shown.
template <typename T>
Kind<T> choice(const Names<T>& names, const std::vector<std::string>& unsupported = {}) {
  const auto name_of = [names](const T& value) {
    for (const auto& [name, named] : names) {
      if (named == value) return name;
    }
    return std::string();
  };
  std::vector<std::string> shown;
  for (const auto& [name, value] : names) {
    if (name == name_of(value)) shown.push_back("`" + name + "`");
  }
  const std::string description = (shown.size() > 1 ? "one of " : "") + join(shown);
  const auto read = [=](const Node& node) -> std::optional<T> {
    for (const auto& [name, value] : names) {
      if (is_word(node, name)) return value;
    }
    refuse_unsupported(node, unsupported, description);
    return std::nullopt;
  };
  return {description, read,
          [=](const T& value) { return name_of(value) == "null" ? OrderedJson() : OrderedJson(name_of(value)); }};
}

// The kind, or a word that stands for a value. The value is asked for when the word is read, and earlier settings
// have been read by then.
template <typename T, typename Value>
Kind<T> or_word(Kind<T> kind, const std::string& word, Value value) {
  kind.description += ", or `" + word + "`";
  kind.read = [=, read = kind.read](const Node& node) { return is_word(node, word) ? value() : read(node); };
  return kind;
}

// The kind, or no value, which is spelled `word` or null.
template <typename T>
Kind<std::optional<T>> optional(const Kind<T>& kind, const std::string& word = "null") {
  const auto read = [=](const Node& node) -> std::optional<std::optional<T>> {
    auto none = std::make_optional(std::optional<T>());
    if (node.is_null() || (word != "null" && is_word(node, word))) return none;
    if (std::optional<T> value = kind.read(node)) return std::make_optional(value);
    return is_word(node, "null") ? none : std::nullopt;
  };
  const auto write = [=](const std::optional<T>& value) {
    return value ? kind.write(*value) : word == "null" ? OrderedJson() : OrderedJson(word);
  };
  return {kind.description + ", or `" + word + "`", read, write};
}

// Null is the empty one.
template <typename T>
Kind<std::vector<T>> any_list_of(const Kind<T>& kind) {
  const auto read = [=](const Node& node) -> std::optional<std::vector<T>> {
    if (!node.is_list() && !node.is_null()) return std::nullopt;
    std::vector<T> values;
    for (const Node& child : node.children) {
      const std::optional<T> value = kind.read(child);
      if (!value) return std::nullopt;
      values.push_back(*value);
    }
    return values;
  };
  return {"a list, each " + kind.description + "; or `null`", read,
          [](const std::vector<T>& values) { return values.empty() ? OrderedJson() : OrderedJson(values); }};
}

template <size_t Size, typename T>
Kind<std::array<T, Size>> list_of(const Kind<T>& kind) {
  const auto read = [=](const Node& node) -> std::optional<std::array<T, Size>> {
    if (!node.is_list() || node.children.size() != Size) return std::nullopt;
    std::array<T, Size> values{};
    for (size_t i = 0; i < Size; ++i) {
      const std::optional<T> value = kind.read(node.children[i]);
      if (!value) return std::nullopt;
      values.at(i) = *value;
    }
    return values;
  };
  return {"a list of " + std::to_string(Size) + ", each " + kind.description, read};
}

}  // namespace kinds
}  // namespace finetune
