#pragma once

#include <string>

#include "base/files.h"
#include "config/node.h"

namespace finetune {

// The bytes of a file or a pipe, as far as one past the size limit. An unreadable one is a ConfigError.
std::string read_config_file(const std::string& file);

// What the paths in that file are relative to.
fs::path config_folder(const std::string& file);

// A map, from YAML or JSON as editors save it: UTF-8 or with a byte-order mark, with any line ends.
Node parse_config_text(const std::string& bytes, Findings& findings);

}  // namespace finetune
