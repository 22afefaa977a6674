#pragma once

#include "hub/hub.h"
#include "run/run_directory.h"
#include "train/job.h"
#include "train/train.h"

// A run's first steps, which all ranks take together. Each can refuse the run, and none loads a weight.
namespace finetune {

// Checks that the ranks have the same settings, and that those suit their hardware.
Hardware agree_on_settings(const Config& config, const Placement& place);

// A new run, or one that is resumed. Only rank 0 has its files, so machines need not share a file system.
struct OpenRun {
  Config config;
  TrainingState state;                    // before the first update of this start
  std::optional<RunDirectory> directory;  // on rank 0
  std::optional<Checkpoint> checkpoint;   // on rank 0, if it resumes
};

OpenRun open_or_resume(const TrainRequest& request, const Placement& place);

// The rows that the adapter has been trained on so far: in the run that is resumed, or in those that it continues.
TrainedRows earlier_rows(const OpenRun& run, Group& group);

// The special tokens that are part of an answer's text: those that this run teaches, and those that it was taught.
std::set<int32_t> find_taught_tokens(const OpenRun& run, const Job& job, Group& group);

// These three fill in the identity of a new run, and hold a resumed one to its own.

// The folder with the model's description, and with its weights too if the plan depends on them.
fs::path fetch_description(const Config& config, Identity& identity, Group& group);
WeightFiles fetch_weights(const Config& config, Identity& identity, Group& group);
void check_data(const Splits& splits, Identity& identity, Group& group);

}  // namespace finetune
