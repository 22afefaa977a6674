#pragma once

#include "config/node.h"

namespace finetune {

// Accounts for every key that is not a setting: it is a section, one of Ludwig's that we lack, or unknown.
void check_keys(const Node& root, bool allow_unknown, Findings& findings);

}  // namespace finetune
