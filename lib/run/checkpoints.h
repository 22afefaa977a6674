#pragma once

#include <map>

#include "base/json.h"
#include "data/identity.h"
#include "weights/safetensors.h"

namespace finetune {

// The size of an optimizer step, fixed at the start and stored, so that a run can resume on more or fewer ranks.
struct GlobalBatch {
  int64_t rows = 1;      // over all ranks
  int64_t batches = 1;   // gradient accumulation steps: Ludwig counts each as one of its `train_steps`
  int64_t replicas = 1;  // the data-parallel ranks that the run started with
};

struct Evaluation {
  int64_t step = 0;                      // the steps done before the evaluation
  std::map<std::string, double> losses;  // by split: training, validation and test, where each exists
  std::map<std::string, Json> metrics;   // the objective's other scores, by split
};

// What must not change when a run resumes.
struct Identity {
  Json settings;
  Json former_defaults = Json::object();  // by key, for a config that leaves those settings out
  std::string model;                      // a hash of the weights
  DataIdentity data;
  std::string commit;  // the model's, if it came from the hub
  int64_t date = 0;    // of the first start
};

// All of a run's progress but its tensors. The position in the data and in the schedule follow from the step count.
struct TrainingState {
  static constexpr int kVersion = 4;

  Identity identity;
  GlobalBatch size;
  int64_t step = 0;  // the steps done

  double loss_scale = 0;  // 0 until a float16 run sets it
  int64_t steps_at_scale = 0;

  double loss_sum = 0;  // since the last evaluation
  int64_t labels = 0;   // the terms of loss_sum: labels, or rows where the loss is a mean over rows

  std::vector<Evaluation> evaluations;
  int64_t best = -1;  // an index into `evaluations`, by trainer.validation_metric

  std::vector<int64_t> rows;  // by rank
  int64_t tokens = 0;
  int64_t computed_tokens = 0;
  double seconds = 0;         // spent in steps
  int64_t metrics_bytes = 0;  // the length of metrics.jsonl

  std::vector<int64_t> untrained_tokens;  // special tokens that the base never trained, and the adapter does
  std::string scored_tokens;              // a hash of the rows on which `evaluations` were scored

  bool is_new() const { return scored_tokens.empty(); }  // as opposed to resumed
  bool evaluated() const { return !evaluations.empty() && evaluations.back().step == step; }
};

Json state_to_json(const TrainingState& state);
TrainingState state_from_json(Json state, int version = TrainingState::kVersion);

// One safetensors file, with the state, a format version and a checksum in its metadata.
struct Checkpoint {
  // The tensors have PEFT's names, under prefixes such as these.
  static constexpr const char* kAdapter = "adapter/";
  static constexpr const char* kRemoved = "removed_from_base/";

  TrainingState state;
  SafetensorsFile file;
};

// A damaged checkpoint is an InputError. An unreadable checkpoint may be sound, and is a MachineError.
Checkpoint open_checkpoint(const fs::path& path);

// The newest sound checkpoint in the folder. Newer, damaged ones are renamed, with a warning.
std::optional<Checkpoint> latest_checkpoint(const fs::path& folder);

// Writes atomically, then removes all checkpoints but the last two and the best.
void save_checkpoint(const fs::path& folder, const TrainingState& state, const NamedTensors& tensors);

}  // namespace finetune
