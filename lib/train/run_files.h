#pragma once

#include "train/train.h"
#include "train/trainer.h"

// What rank 0 writes and says at the start and at the end of a run.
namespace finetune {

struct RankSummary {
  std::string device;
  int64_t weight_bytes = 0;
  int64_t peak_memory = 0;
  std::string adapter_sha256;
};

struct RunOutcome {
  std::string status;  // finished, stopped_early, max_time or signal
  int64_t resumed_from = 0;
  std::vector<RankSummary> ranks;
};

// description.json, config.yaml and Ludwig's model_hyperparameters.json.
void write_description(const RunDirectory& directory, const TrainRequest& request, const TrainingState& state,
                       int64_t updates);

// Also gives it, and logs its gist.
OrderedJson write_summary(const RunDirectory& directory, const TrainingState& state, const Plan& plan,
                          const RunOutcome& outcome);

}  // namespace finetune
