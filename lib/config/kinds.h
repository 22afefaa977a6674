#pragma once

#include "base/json.h"
#include "base/strings.h"
#include "config/config.h"
#include "config/node.h"

namespace finetune {

// The type of a setting's value: how the value is described, read and written.
template <typename T>
struct Kind {
  std::string description;
  // No value if the node does not fit the description. A more specific fault is thrown as a ConfigError.
  std::function<std::optional<T>(const Node&)> read;
  std::function<OrderedJson(const T&)> write = [](const T& value) { return OrderedJson(value); };
};

template <typename T>
using Names = std::vector<std::pair<std::string, T>>;

namespace kinds {

constexpr int64_t kLargestCount = INT32_MAX;  // so that a product of two cannot overflow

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

// These kinds give absolute paths. `folder` is the folder of the config file.
Kind<std::string> file_path(const fs::path& folder);
Kind<Paths> file_paths(const fs::path& folder);
Kind<std::string> folder_or_hub_id(const fs::path& folder);
Kind<std::string> model_name(const fs::path& folder);  // or one of Ludwig's presets

// One of `others`, or a score of generated answers.
Kind<std::string> score_name(const Kind<std::string>& others);
Kind<std::vector<std::string>> target_modules();
Kind<std::vector<std::string>> target_parameters();
Kind<std::vector<std::string>> saved_modules();
template <typename T>  // double or int64_t
Kind<ModulePatterns> module_patterns(const Kind<T>& values);
Kind<std::vector<std::array<int64_t, 2>>> device_map();
Kind<std::vector<std::optional<int64_t>>> device_memory();

// Unquoted scalars become numbers and booleans where they spell those.
OrderedJson to_json(const Node& node);
Node to_node(const OrderedJson& value);

// Whether the node spells `word`, ignoring case. "null" also matches YAML's null and Python's None.
bool is_word(const Node& node, std::string_view word);
// Throws a ConfigError if the node is one of the `unsupported` values, which Ludwig accepts.
void refuse_unsupported(const Node& node, const std::vector<std::string>& unsupported, const std::string& description);

// One of some names. A name that repeats an earlier name's value is an alias, and is left out of the description.
template <typename T>
Kind<T> choice(const Names<T>& names, const std::vector<std::string>& unsupported = {}) {
  const auto name_of = [names](const T& value) {
    const auto found = std::ranges::find(names, value, &std::pair<std::string, T>::second);
    return found == names.end() ? std::string() : found->first;
  };
  std::vector<std::string> shown;
  for (const auto& [name, value] : names)
    if (name == name_of(value)) shown.push_back("`" + name + "`");
  const std::string description = (shown.size() > 1 ? "one of " : "") + join(shown);
  const auto read = [=](const Node& node) -> std::optional<T> {
    for (const auto& [name, value] : names)
      if (is_word(node, name)) return value;
    refuse_unsupported(node, unsupported, description);
    return std::nullopt;
  };
  return {description, read,
          [=](const T& value) { return name_of(value) == "null" ? OrderedJson() : OrderedJson(name_of(value)); }};
}

// A choice among the values of an enum, or false and true, in order. Aliases follow a name after `|`.
template <typename T>
Kind<T> enumeration(const std::vector<std::string>& spellings, const std::vector<std::string>& unsupported = {}) {
  Names<T> names;
  for (size_t index = 0; index < spellings.size(); ++index)
    for (const std::string& name : split(spellings[index], '|')) names.emplace_back(name, static_cast<T>(index));
  return choice(names, unsupported);
}

// The kind, or a word that stands for `value()`, which may use earlier settings: those are read first.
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

// Each node's value, or nothing if any node does not fit.
template <typename T>
std::optional<std::vector<T>> read_each(const std::vector<Node>& nodes, const Kind<T>& kind) {
  std::vector<T> values;
  for (const Node& node : nodes) {
    const std::optional<T> value = kind.read(node);
    if (!value) return std::nullopt;
    values.push_back(*value);
  }
  return values;
}

// Null stands for the empty list.
template <typename T>
Kind<std::vector<T>> any_list_of(const Kind<T>& kind) {
  return {"a list, each " + kind.description + "; or `null`",
          [=](const Node& node) {
            return node.is_list() || node.is_null() ? read_each(node.children, kind) : std::nullopt;
          },
          [](const std::vector<T>& values) { return values.empty() ? OrderedJson() : OrderedJson(values); }};
}

template <size_t Size, typename T>
Kind<std::array<T, Size>> list_of(const Kind<T>& kind) {
  const auto read = [=](const Node& node) -> std::optional<std::array<T, Size>> {
    const auto values = node.is_list() && node.children.size() == Size ? read_each(node.children, kind) : std::nullopt;
    if (!values) return std::nullopt;
    std::array<T, Size> fixed{};
    std::ranges::copy(*values, fixed.begin());
    return fixed;
  };
  return {"a list of " + std::to_string(Size) + ", each " + kind.description, read};
}

}  // namespace kinds
}  // namespace finetune
