#pragma once

#include "starter/translation.h"

namespace finetune {

// Gives a layout of conversations the chat template that the other tool calls `name`, under its `key`. With `trims`,
// that tool's llama3 strips each turn's text. Other layouts stay as they are.
void use_chat_format(Translation& theirs, const std::string& key, const std::string& name,
                     const std::string& base_model, bool trims, OrderedJson& layout);

}  // namespace finetune
