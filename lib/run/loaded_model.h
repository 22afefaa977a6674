#pragma once

#include "engine/base_cache.h"
#include "engine/placement.h"
#include "engine/plan.h"
#include "run/trained_run.h"

namespace finetune {

// One rank's part of a run's model, for forward passes alone. Several ranks split the layers, however they trained.
class LoadedModel {
 public:
  // All ranks make it together. No row may be longer than `longest_row`.
  LoadedModel(const TrainedRun& run, Variant variant, const Placement& place, int64_t longest_row, BaseCache& bases);

  // What each rank would take, at most.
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
