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

// description.json, config.yaml, Ludwig's model_hyperparameters.json, and the hashes of the training rows.
void write_description(const RunDirectory& directory, const TrainRequest& request, const Job& job,
                       const TrainingState& state, int64_t updates);

// Gives what puts the tokenizer, the prompt format and the generation settings beside the adapter, once that is first
// saved. The template is read now, so that a later edit cannot reach the run.
std::function<void()> keep_tokenizer(const RunDirectory& directory, const Job& job);

// The base as the run holds it, for an adapter that fits no other. Does nothing if it is there.
void write_changed_base(const RunDirectory& directory, const Job& job, const WeightFiles& files, at::Device device,
                        const Tensor& removed);

// With the model card and the report. Also gives it, and logs its gist.
OrderedJson write_summary(const RunDirectory& directory, const TrainingState& state, const Plan& plan,
                          const RunOutcome& outcome);

}  // namespace finetune
