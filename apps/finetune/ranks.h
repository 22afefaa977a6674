#pragma once

#include <functional>

#include "engine/placement.h"
#include "grammar/grammar.h"
#include "options.h"
#include "run/trained_run.h"

namespace finetune {

// The run that --model_path names, with the flags' overrides.
TrainedRun open_run(const Options& options);

// The grammar of --schema, or null without the flag.
Grammar schema_grammar(const Options& options, const Prompter& prompter);

// Calls `body` on each rank of a command that uses a trained model, and returns the exit code. By default there is one
// rank, or one for each GPU if the model needed several to train.
int run_on_model_ranks(const Options& options, const std::function<void(const TrainedRun&, const Placement&)>& body);

// The GPUs, or 1 for the CPU.
inline int count_devices(const Machine& machine) { return std::max(static_cast<int>(machine.gpus.size()), 1); }

void warn_if_gpu_is_unused(const Machine& machine);

}  // namespace finetune
