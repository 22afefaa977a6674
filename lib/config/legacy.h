#pragma once

#include "config/node.h"

namespace finetune {

// Rewrites Ludwig's older and shorter forms as the keys that settings.cpp declares. It may be called again.
void upgrade_forms(Node& root, Findings& findings);

// Merges defaults.text under the features, whose own keys win.
void apply_feature_defaults(Node& root, Findings& findings);
// trainer.beta becomes that of the trainer's type, such as trainer.dpo_beta.
void name_beta(Node& root, Findings& findings);

}  // namespace finetune
