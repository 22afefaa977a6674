#pragma once

#include "base/json.h"
#include "config/node.h"

namespace finetune {

constexpr size_t kMaxYamlDepth = 32;
constexpr std::string_view kNoBreakSpace = "\xC2\xA0";  // looks like a space, but to YAML is a letter

// One document in UTF-8, with aliases and merge keys expanded. The values' origins start from `origin`.
// A repeated key goes to the findings; broken syntax or an exceeded limit is a ConfigError at once.
Node parse_yaml(const std::string& text, const Origin& origin, Findings& findings);

// YAML 1.1 and 1.2 readers both get the same value back.
std::string emit_yaml(const OrderedJson& value);

// The bytes of a file or a pipe, up to just past the size limit. An unreadable file is a ConfigError.
std::string read_config_file(const std::string& file);

// The folder that the paths in a config file are relative to.
fs::path config_folder(const std::string& file);

// Parses YAML or JSON to a map. The text is UTF-8 or has a byte-order mark, and may have any line ends.
Node parse_config_text(const std::string& bytes, Findings& findings);

}  // namespace finetune
