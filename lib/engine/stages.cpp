#include <algorithm>

#include "base/error.h"
#include "engine/plan.h"

namespace finetune {
namespace {

// The least that the stage needs with a single layer.
int64_t least_memory(const PlanRequest& request, size_t stage, size_t stages) {
  ModelSetup setup = request.setup;
  const int64_t depth = setup.architecture.depth();
  const int64_t layer = stage + 1 == stages ? depth - 1 : static_cast<int64_t>(stage);
  setup.layers = {layer, layer + 1};
  setup.recompute.assign(depth, Recompute::Full);
  setup.micro_batch_tokens = request.workload.longest_row;
  setup.chunk_tokens = std::min<int64_t>(setup.micro_batch_tokens, 512);
  DryRun dry_run(setup, request.adapter);
  return measure_budget(dry_run, setup, request.workload, static_cast<int>(stages - stage)).peak();
}

// Equal work, the head's included, except that a stage's weights must leave room for its activations.
std::vector<int64_t> balanced_depths(const PlanRequest& request, const std::vector<Stage>& stages) {
  constexpr double kComfortablyFull = 0.85;
  const Architecture& model = request.setup.architecture;
  const int64_t layer_bytes = FrozenLayer::mean_size(request.setup);
  const double head_work = row_cost(request.setup).per_label * static_cast<double>(model.depth());
  std::vector<int64_t> least(stages.size());
  for (size_t stage = 0; stage < stages.size(); ++stage) least[stage] = least_memory(request, stage, stages.size());

  std::vector<int64_t> depths(stages.size(), 1);
  const auto burden = [&](size_t stage) {  // with one more layer
    const double filled =
        static_cast<double>(least[stage] + (depths[stage] * layer_bytes)) / static_cast<double>(stages[stage].limit);
    return std::pair{std::max(filled, kComfortablyFull),
                     static_cast<double>(depths[stage]) + (stage + 1 == stages.size() ? head_work : 0)};
  };
  for (int64_t placed = std::ssize(stages); placed < model.depth(); ++placed) {
    size_t lightest = 0;
    for (size_t stage = 1; stage < stages.size(); ++stage) {
      if (burden(stage) < burden(lightest)) lightest = stage;
    }
    ++depths[lightest];
  }
  return depths;
}

std::vector<int64_t> mapped_depths(const BackendConfig& backend, int64_t depth) {
  if (backend.device_map.back()[1] + 1 != depth) {
    throw ConfigError(
        "backend.device_map: the map ends at layer {}, and the model's last is {}. Change the map, or use `balanced`.",
        backend.device_map.back()[1], depth - 1);
  }
  std::vector<int64_t> depths;
  for (const auto& [first, last] : backend.device_map) depths.push_back(last + 1 - first);
  return depths;
}

}  // namespace

std::vector<Stage> split_into_stages(const PlanRequest& request) {
  const BackendConfig& backend = request.config.backend;
  const int64_t depth = request.setup.architecture.depth();
  const Mesh mesh = request.mesh();
  if (mesh.stages > depth) {
    throw ConfigError(
        "backend.type: a pipeline of {} ranks needs as many layers, and the model has {}. Lower --nproc, or raise "
        "backend.replicas.",
        mesh.stages, depth);
  }
  std::vector<Stage> stages(mesh.stages, {request.setup, {}, INT64_MAX});
  for (int rank = 0; rank < std::ssize(request.limits); ++rank) {
    Stage& stage = stages[mesh.stage_of(rank)];
    stage.limit = std::min(stage.limit, request.limits[rank]);
    stage.setup.shards = mesh.shards;
  }
  if (!backend.pipelined()) return stages;
  for (size_t stage = 0; stage < std::min(stages.size(), backend.max_memory.size()); ++stage)
    stages[stage].limit = std::min(stages[stage].limit, backend.max_memory[stage].value_or(INT64_MAX));
  const auto depths = backend.device_map.empty() ? balanced_depths(request, stages) : mapped_depths(backend, depth);
  int64_t first = 0;
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    stages[stage].setup.layers = {first, first + depths[stage]};
    first += depths[stage];
  }
  return stages;
}

}  // namespace finetune
