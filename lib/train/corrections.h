#pragma once

#include "run/state.h"
#include "train/job.h"

// A run that an earlier release began goes on under today's rules, and is told where those differ.
namespace finetune {

// Makes the stored settings what this release would have read from the same config.
void correct_settings(TrainingState& state, const Config& config);

// On the schedule and the model. `untied` is whether the model's files hold a head that its config ties.
void warn_of_corrections(const TrainingState& state, const Job& job, bool untied);

}  // namespace finetune
