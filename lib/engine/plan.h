#pragma once

#include "base/json.h"
#include "config/compatibility.h"
#include "engine/budget.h"

namespace finetune {

struct PlanRequest {
  const Config& config;
  const ModelSetup& setup;  // from setup_for
  const AdapterLayout& adapter;
  Workload workload;
  std::vector<int64_t> limits;  // bytes, by rank
  int64_t host_limit;           // for what one rank pins
  double gather_cost = 0;
  bool shares_gpu = false;  // with a sweep's other workers, whose plans come later and need the idle memory
  std::function<std::string(const PlanRequest&)> advise;  // what to change if nothing fits; may be empty

  Mesh mesh() const { return config.backend.mesh(static_cast<int>(limits.size())); }
};

// What the ranks of one pipeline stage do, in every replica; the other backends have a single stage.
struct Stage {
  ModelSetup setup;
  Budget budget;
  int64_t limit;
};

struct Plan {
  Mesh mesh;
  std::vector<Stage> stages;
  int64_t micro_batches = 1;  // that a step is expected to take
  CacheSize cache;            // if training generates
  double relative_time = 1;   // of a step, to that of its tokens in one piece and without recomputing

  const Stage& stage_of(int rank) const { return stages[mesh.stage_of(rank)]; }
  int64_t micro_batch_tokens() const { return stages.front().setup.micro_batch_tokens; }
  int64_t peak() const;
  Recompute heaviest_recompute() const;
};

// The fastest plan that fits, by an estimate of a step's time; among plans that are nearly as fast, the leanest.
// On a GPU with memory to spare, that plan then keeps layers dequantised and recomputes less, up to the limit.
// A pure function of the request, so all ranks get the same. If none fits, a MachineError says what would.
Plan make_plan(const PlanRequest& request);

// Whether make_plan would find a plan. Far quicker than finding one.
bool fits(const PlanRequest& request);

// Each stage's layers, shards and memory limit, before anything else is planned. In stages.cpp.
std::vector<Stage> split_into_stages(const PlanRequest& request);

// The floating-point operations that a rank could do while a gather brings it one byte. Without a measured rate, in
// bytes a second, GPUs are taken to be on PCIe.
double gather_cost(const Hardware& hardware, const ModelSetup& setup, std::optional<double> rate);

// How a row's work compares with its tokens', for dealing rows to ranks.
RowCost row_cost(const ModelSetup& setup);

OrderedJson plan_to_json(const Plan& plan);
std::string describe_plan(const Plan& plan);

}  // namespace finetune
