#pragma once

#include "starter/translation.h"

// Transformers' TrainingArguments, which both tools pass on, though under keys of their own.
namespace finetune {

// With the rate, the seed and the run's length.
void carry_optimizer(Translation& theirs, const std::string& optimizer_key, const std::string& epochs_key);
// After that.
void carry_schedule(Translation& theirs, const std::string& scheduler_key, const std::string& usual_scheduler);

}  // namespace finetune
