#pragma once

#include <functional>

#include "starter/columns.h"
#include "starter/draft.h"

namespace finetune {

// Adds to the choice, or throws.
using AskColumns = std::function<void(const DataSurvey& data, const UnclearColumns& doubt, ColumnChoice& choice)>;

// A config for the data and the base model that the flags name.
Draft suggest_config(const ConfigSource& flags, ColumnChoice choice, const AskColumns& ask);

}  // namespace finetune
