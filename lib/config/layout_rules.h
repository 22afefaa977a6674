#pragma once

#include "config/config.h"
#include "config/node.h"

namespace finetune {

// Checks the features and the prompt, which say how a row becomes tokens. They are written under `section`: the top
// level, or one of `datasets`.
void check_layout(const Config& config, const std::string& section, const Node& root, Findings& findings);

}  // namespace finetune
