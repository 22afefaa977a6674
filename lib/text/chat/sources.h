#pragma once

#include <optional>

#include "text/chat/format.h"
#include "text/tokenizers/settings.h"

namespace finetune::chat {

// The model's template of that name, "default" or "tool_use", wherever Transformers would find it.
std::optional<Source> find_source(const tokenizers::Settings& settings, const std::string& name);

}  // namespace finetune::chat
