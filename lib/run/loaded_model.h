#pragma once

#include "engine/placement.h"
#include "engine/plan.h"
#include "engine/setup.h"
#include "run/trained_run.h"

namespace finetune {

// One rank's part of a run's model, for forward passes only. A replica's ranks form a pipeline, under any backend.
class LoadedModel {
 public:
  // All ranks construct the model together. No row may be longer than `longest_row`.
  LoadedModel(const TrainedRun& run, Variant variant, const Placement& place, int64_t longest_row, BaseCache& bases,
              const LaterUse& later = {});

  // The most memory that a rank would need, in one pipeline of the hardware's ranks.
  static int64_t bytes(const TrainedRun& run, const Hardware& hardware, int64_t longest_row);

  const Placement& place() const { return place_; }
  const Config& config() const { return config_; }
  const Plan& plan() const { return plan_; }
  const AdapterLayout& adapter() const { return adapter_.layout; }
  Model& model() { return *model_; }

 private:
  const Placement& place_;
  Config config_;
  ModelSetup setup_;
  PeftAdapter adapter_;
  Plan plan_;
  std::optional<Model> model_;
};

}  // namespace finetune
