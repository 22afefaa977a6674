#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/json.h"
#include "config/config.h"
#include "config/node.h"

namespace finetune {

// One key, bound to its field in one Config.
struct Setting {
  std::string key;
  std::string default_value;  // YAML; empty if the key is required
  std::string values;         // what it takes, in words
  std::string help;
  bool affects_result;                    // so a resumed run must keep it
  std::function<bool(const Node&)> read;  // false if the value is not among `values`
  std::function<OrderedJson()> write;
  // False where trainer.type has no use for it, and then it is not written.
  std::function<bool()> applies = [] { return true; };
};

// Every setting of the sections that the config has, in reading order. Paths that are read are relative to `folder`.
std::vector<Setting> settings_of(Config& config, const fs::path& folder = {});

// Gives the config those optional sections for whose keys `wanted` is true.
void add_sections(Config& config, const std::function<bool(const std::string&)>& wanted);
// One with every section, and one of `datasets`.
Config config_with_all_sections();

}  // namespace finetune
