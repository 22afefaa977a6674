#pragma once

#include <optional>

#include "config/node.h"

namespace finetune {

// Rewrites Ludwig's older and shorter forms as the declared keys. A second call is harmless.
void upgrade_forms(Node& root, Findings& findings);

// Merges defaults.text under the features, whose own keys win.
void apply_feature_defaults(Node& root, Findings& findings);
// Renames trainer.beta to the objective's own key, such as trainer.dpo_beta.
void name_beta(Node& root, Findings& findings);

enum class OtherTool { Axolotl, LlamaFactory };

// The tool that a config was written for, if it has that tool's keys and neither features nor a prompt.
std::optional<OtherTool> recognise_tool(const Node& root);
inline const char* name_of(OtherTool tool) { return tool == OtherTool::Axolotl ? "Axolotl" : "LLaMA-Factory"; }

}  // namespace finetune
