#pragma once

#include <map>
#include <optional>

#include "base/json.h"
#include "data/dataset.h"

namespace finetune {

// What an update is. It is fixed at the start and stored, so that a run can resume on another number of ranks.
struct UpdateSize {
  int64_t rows = 1;
  int64_t batches = 1;   // Ludwig's steps in one update
  int64_t replicas = 1;  // the data-parallel ranks that the run started with
};

struct Evaluation {
  int64_t update = 0;
  std::map<std::string, double> losses;  // by split: training, validation and test, where there is one
  std::map<std::string, Json> metrics;   // by split too: the objective's other scores
};

// What must not change when a run resumes.
struct Identity {
  Json settings;
  std::string model;  // a hash
  DataIdentity data;
  std::string commit;  // the model's, if it came from the hub
  int64_t date = 0;    // of the first start
};

// All of a run's progress but its tensors. The position in the data and in the schedule follow from `update`.
struct TrainingState {
  static constexpr int kVersion = 3;

  Identity identity;
  UpdateSize size;
  int64_t update = 0;  // how many are done

  double loss_scale = 0;  // 0 until a float16 run sets it
  int64_t updates_at_scale = 0;

  // Since the last evaluation.
  double loss_sum = 0;
  int64_t labels = 0;  // or rows, where the loss is a mean over those

  std::vector<Evaluation> evaluations;
  int64_t best = -1;  // by trainer.validation_metric

  std::vector<int64_t> rows;  // by rank
  int64_t tokens = 0;
  int64_t computed_tokens = 0;
  double seconds = 0;         // in updates
  int64_t metrics_bytes = 0;  // the length of metrics.jsonl

  int trained_under = kVersion;  // the version that made the latest updates
  // The run began before version 3, and keeps the dropout masks that it had: they follow a row's index, not its tokens.
  bool masks_by_row = false;

  bool evaluated() const { return !evaluations.empty() && evaluations.back().update == update; }
};

std::string serialize(const TrainingState& state);
TrainingState parse_state(const std::string& text, int version = TrainingState::kVersion);

}  // namespace finetune
