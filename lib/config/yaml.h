#pragma once

#include <string>

#include "base/json.h"
#include "config/node.h"

namespace finetune {

constexpr size_t kMaxYamlBytes = 1 << 20;  // of the file, and again of its text once aliases are expanded
constexpr size_t kMaxYamlValues = 20'000;
constexpr size_t kMaxYamlDepth = 32;

constexpr std::string_view kNoBreakSpace = "\xC2\xA0";  // looks like a space, but to YAML is a letter

// One document in UTF-8, with aliases and merge keys expanded. Its values' origins start from `origin`.
// A repeated key goes to the findings; broken syntax or a passed limit is a ConfigError at once.
Node parse_yaml(const std::string& text, const Origin& origin, Findings& findings);

// YAML 1.1 and 1.2 readers alike get the same value back.
std::string emit_yaml(const OrderedJson& value);

}  // namespace finetune
