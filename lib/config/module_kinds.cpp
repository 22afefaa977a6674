#include <algorithm>

#include "base/error.h"
#include "base/regex.h"
#include "config/kinds.h"

namespace finetune::kinds {
namespace {

using ModuleNames = std::vector<std::string>;

bool is_module_name(const Node& node) {
  return !node.text.empty() && std::ranges::all_of(node.text, [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '.' || letter == '-';
  });
}

std::optional<ModuleNames> read_names(const Node& node) {
  if (node.is_null()) return ModuleNames();
  const std::vector<Node> modules = node.is_list() ? node.children : std::vector{node};
  if (modules.empty() || !std::ranges::all_of(modules, is_module_name)) return std::nullopt;
  ModuleNames names;
  names.reserve(modules.size());
  for (const Node& module : modules) names.push_back(module.text);
  if (names.size() > 1 && std::ranges::count(names, "all-linear") > 0) {
    throw ConfigError("`all-linear` already names every projection. Give it alone, or list the modules.");
  }
  return names;
}

std::optional<ModuleNames> read_tables(const Node& node) {
  const std::optional<ModuleNames> names = read_names(node);
  const auto is_table = [](const std::string& name) { return name == "embed_tokens" || name == "lm_head"; };
  return names && std::ranges::all_of(*names, is_table) ? names : std::nullopt;
}

OrderedJson write_names(const ModuleNames& names) { return names.empty() ? OrderedJson() : OrderedJson(names); }

void check_pattern(const std::string& pattern) { const Regex compiled(pattern); }

template <typename T>
Kind<ModulePatterns> patterns_of(const Kind<T>& values) {
  const auto read = [values](const Node& node) -> std::optional<ModulePatterns> {
    if (!node.is_null() && !node.is_map()) return std::nullopt;
    ModulePatterns patterns;
    for (const Node& entry : node.children) {
      const std::optional<T> value = values.read(entry);
      if (!value) return std::nullopt;
      check_pattern(entry.name);
      patterns.emplace_back(entry.name, *value);
    }
    return patterns;
  };
  const auto write = [](const ModulePatterns& patterns) {
    OrderedJson map;
    for (const auto& [pattern, value] : patterns) map[pattern] = static_cast<T>(value);
    return map;
  };
  return {
      "a map such as `{v_proj: 32}`, from a regular expression for the end of a module's path to " + values.description,
      read, write};
}

}  // namespace

Kind<ModuleNames> target_modules() {
  return {"a list of module names such as `[q_proj, v_proj]`, `all-linear`, or `null`", read_names, write_names};
}

Kind<ModuleNames> table_modules() {
  return {"a list of `embed_tokens`, `lm_head` or both, or `null`", read_tables, write_names};
}

Kind<ModulePatterns> module_patterns(const Kind<double>& values) { return patterns_of(values); }
Kind<ModulePatterns> module_patterns(const Kind<int64_t>& values) { return patterns_of(values); }

}  // namespace finetune::kinds
