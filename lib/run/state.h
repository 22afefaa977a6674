#pragma once

#include <map>
#include <optional>

#include "base/json.h"
#include "data/identity.h"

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
  Json former_defaults = Json::object();  // by key, for a config that leaves those settings out
  std::string model;                      // a hash
  DataIdentity data;
  std::string commit;  // the model's, if it came from the hub
  int64_t date = 0;    // of the first start
};

// All of a run's progress but its tensors. The position in the data and in the schedule follow from `update`.
struct TrainingState {
  static constexpr int kVersion = 4;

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

  std::vector<int64_t> untrained_tokens;  // of the base, whose rows the adapter trains unasked
  std::string scored_tokens;              // a hash of the rows that stored scores are of

  // No checkpoint is behind it.
  bool is_new() const { return scored_tokens.empty(); }
  bool evaluated() const { return !evaluations.empty() && evaluations.back().update == update; }
};

std::string serialize(const TrainingState& state);
TrainingState parse_state(const std::string& text, int version = TrainingState::kVersion);

}  // namespace finetune
