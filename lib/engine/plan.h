#pragma once

#include "base/json.h"
#include "config/compatibility.h"
#include "engine/budget.h"
#include "engine/hosts.h"

namespace finetune {

// What a rank does in a second.
struct Rates {
  double operations = 0;  // in matmuls
  double gather = 1;      // bytes from the other shards
  double host_link = 1;   // bytes from host memory
};

struct PlanRequest {
  const Config& config;
  const ModelSetup& setup;  // from setup_for
  const AdapterLayout& adapter;
  Workload workload;
  std::vector<int64_t> limits;  // bytes, by rank
  std::vector<Host> hosts;
  Rates rates;
  bool shares_gpu = false;  // with a sweep's other workers, whose plans come later and need the idle memory
  std::function<std::string(const PlanRequest&)> advise;  // what to change if nothing fits; may be empty
  std::vector<int64_t> streamed;  // by stage, if the numbers of streamed layers are already decided

  Mesh mesh() const { return config.backend.mesh(static_cast<int>(limits.size())); }
};

// What the ranks of one pipeline stage do, in every replica; the other backends have a single stage.
struct Stage {
  ModelSetup setup;
  Budget budget;
  int64_t limit;

  int64_t idle_bytes() const { return limit - budget.peak() - budget.later; }
  bool fits() const { return idle_bytes() >= 0; }
  // What a KV cache may take in training.
  int64_t room_for_cache() const {
    return budget.model.activations(budget.in_flight) - budget.model.forward_only + idle_bytes();
  }
};

// What streamed layers cost. All three are estimates.
struct StreamingCost {
  double rate;      // of the link to host memory, in bytes a second
  double seconds;   // of one pass's copies
  double slowdown;  // of a step, to the same step with those layers on the device
};

struct Plan {
  Mesh mesh;
  std::vector<Stage> stages;
  int64_t micro_batches = 1;  // that a step is expected to take
  CacheSize cache;            // if training generates
  double relative_time = 1;   // of a step, to that of its tokens in one piece and without recomputing
  int64_t host_bytes = 0;     // on the machine that needs the most
  std::optional<StreamingCost> streaming;

  const Stage& stage_of(int rank) const { return stages[mesh.stage_of(rank)]; }
  int64_t micro_batch_tokens() const { return stages.front().setup.micro_batch_tokens; }
  int64_t peak() const;
  int64_t bytes_on(const Host& host) const;
  HostShortage host_shortage(const std::vector<Host>& hosts) const;
  Recompute heaviest_recompute() const;
};

// The fastest plan that fits, by an estimate of a step's time; among plans that are nearly as fast, the leanest.
// Layers stream from host memory only if nothing else fits, or if that is clearly faster.
// On a GPU with memory to spare, that plan then keeps layers dequantised and recomputes less, up to the limit.
// A pure function of the request, so all ranks get the same. If none fits, a MachineError says what would.
Plan make_plan(const PlanRequest& request);

// Whether make_plan would find a plan. Far quicker than finding one.
bool fits(const PlanRequest& request);

// Each stage's layers, shards and memory limit, before anything else is planned. In stages.cpp.
std::vector<Stage> split_into_stages(const PlanRequest& request);

// Without a measured `gather_rate`, GPUs are taken to be on PCIe. In step_time.cpp, like row_cost.
Rates estimate_rates(const Hardware& hardware, const ModelSetup& setup, std::optional<double> gather_rate = {});

// How a row's work compares with its tokens', for dealing rows to ranks.
RowCost row_cost(const ModelSetup& setup);

OrderedJson plan_to_json(const Plan& plan);
std::string describe_plan(const Plan& plan);
std::string describe_streaming(const Plan& plan);  // of a plan that streams

}  // namespace finetune
