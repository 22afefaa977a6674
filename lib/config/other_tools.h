#pragma once

#include <optional>

#include "config/node.h"

namespace finetune {

enum class OtherTool { Axolotl, LlamaFactory };

// Whose config this is, if it has another tool's keys and says nothing of its rows in ours.
std::optional<OtherTool> recognise_tool(const Node& root);

inline const char* name_of(OtherTool tool) { return tool == OtherTool::Axolotl ? "Axolotl" : "LLaMA-Factory"; }

}  // namespace finetune
