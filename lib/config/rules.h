#pragma once

#include "config/config.h"
#include "config/node.h"

namespace finetune {

// Checks the settings against each other, and notes those that are likely to surprise. `root` is what was written.
void check_rules(const Config& config, const Node& root, Findings& findings);
// Those on rewards, and on sampling while it is to be trained.
void check_reinforcement(const Config& config, const Node& root, bool trained, Findings& findings);

}  // namespace finetune
