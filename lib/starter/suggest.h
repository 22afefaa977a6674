#pragma once

#include "starter/draft.h"

namespace finetune {

// A config for the data and the base model that the flags name. `target` is the column to learn, if the user has said.
Draft suggest_config(const ConfigSource& flags, const std::optional<std::string>& target);

}  // namespace finetune
