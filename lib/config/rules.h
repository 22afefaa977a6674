#pragma once

#include "config/config.h"
#include "config/node.h"

namespace finetune {

// A key of Ludwig's that is not a setting here.
struct UnsupportedKey {
  std::string key;  // a final * stands for any ending of the last name
  // The values, besides null, that would not change the result, and so only get a note: words between |, or * for all.
  std::string harmless;
  std::string reason;  // why any other value is an error, or else what the note says
};
std::vector<UnsupportedKey> unsupported_keys();

// Reports each key that is neither a setting nor a section: an unsupported key of Ludwig's, or an unknown key.
void check_keys(const Node& root, bool allow_unknown, Findings& findings);

// Checks the settings against each other, and notes values that are likely to surprise. `root` is the config's YAML.
// The config of a run that is already `trained` may decode greedily, whatever its objective.
void check_rules(const Config& config, const Node& root, bool trained, Findings& findings);

}  // namespace finetune
