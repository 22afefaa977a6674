#pragma once

#include "options.h"
#include "starter/columns.h"

namespace finetune {

// Shows the columns, and asks at a terminal for what `choice` lacks. With no terminal, that is a ConfigError, which
// gives the command to complete.
void ask_for_columns(const Options& options, const DataSurvey& data, const UnclearColumns& doubt, ColumnChoice& choice);

}  // namespace finetune
