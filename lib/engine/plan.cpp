#include "engine/plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>

#include "base/error.h"
#include "base/strings.h"
#include "config/config.h"

namespace finetune {
namespace {

// From the fastest to the leanest, with a layer's relative time. The times follow from the work that each repeats.
constexpr std::array kModes = {Recompute::None, Recompute::Partial, Recompute::Full, Recompute::Offload};
constexpr std::array kModeTimes = {1.0, 1.015, 1.29, 1.32};

constexpr std::array<int64_t, 3> kChunkSizes = {8192, 2048, 512};
constexpr double kNearlyAsFast = 1.02;
constexpr int64_t kIdleShare = 6;  // a limit is tight if the leanest plan leaves less than a sixth of it idle

int64_t mode_index(Recompute mode) { return std::ranges::find(kModes, mode) - kModes.begin(); }

// Every chunk dequantises every expert, and leaves each one's last tile half empty. That is put at the work of so many
// slots for each expert, and returned in tokens.
double expert_overhead(const ModelSetup& setup) {
  const Architecture& model = setup.architecture;
  const double slots = setup.target == at::kCUDA ? 64 : 16;
  const auto active = static_cast<double>(model.active_parameters_in_layers());
  return slots * (static_cast<double>(model.parameters_in_layers()) - active) / active;
}

void set_cache(Stage& stage, const CacheSize& cache) {
  Budget& budget = stage.budget;
  budget.activations -= budget.model.activations(budget.in_flight);
  budget.model.cache = cache_bytes(stage.setup, cache);
  budget.activations += budget.model.activations(budget.in_flight);
}

bool is_within_limit(const Stage& stage) { return stage.budget.peak() <= stage.limit; }

// at(rung) for the lowest rung above `low` that fits; see Planner::at_rung. The rung `high` is known to fit.
template <typename At>
Stage lowest_fitting(int64_t low, int64_t high, At at) {
  while (high - low > 1) {
    const int64_t rung = (low + high) / 2;
    (is_within_limit(at(rung)) ? high : low) = rung;
  }
  return at(high);
}

struct Candidate {
  Plan plan;
  double time;
};

class Planner {
 public:
  explicit Planner(const PlanRequest& request)
      : request_(request), trainer_(request.config.trainer), stages_(split_into_stages(request)) {
    for (const Stage& stage : stages_) dry_runs_.emplace_back(stage.setup, request.adapter);
    const bool chosen = trainer_.recompute != Recompute::Auto;
    const Recompute fastest = trainer_.enable_gradient_checkpointing ? Recompute::Full : Recompute::None;
    const Recompute leanest = on_gpu() ? Recompute::Offload : Recompute::Full;
    first_mode_ = mode_index(chosen ? trainer_.recompute : fastest);
    last_mode_ = mode_index(chosen ? trainer_.recompute : leanest);
    const ModelSetup& setup = stages_.front().setup;
    const Architecture& model = setup.architecture;
    gathered_bytes_ = static_cast<double>(FrozenLayer::mean_size(setup) * model.depth()) * (1 - (1.0 / setup.shards));
    // A token costs 2 operations a weight in each direction.
    tokens_per_byte_ = request.gather_cost / static_cast<double>(2 * model.active_parameters_in_layers());
  }

  Plan best() const {
    std::vector<Candidate> candidates;
    double fastest = INFINITY;
    for (const int64_t tokens : micro_batch_sizes()) {
      for (const int64_t chunk : chunk_sizes(tokens)) {
        for (int64_t mode = first_mode_; mode <= last_mode_; ++mode) {
          if (step_time(tokens, chunk, kModeTimes[mode]) > fastest * kNearlyAsFast) break;
          const std::optional<Candidate> candidate = fit(tokens, chunk, mode);
          if (!candidate) break;
          fastest = std::min(fastest, candidate->time);
          candidates.push_back(*candidate);
        }
      }
    }
    std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.time > fastest * kNearlyAsFast; });
    if (candidates.empty()) refuse();
    auto [plan, time] =
        std::ranges::min(candidates, {}, [](const Candidate& candidate) { return candidate.plan.peak(); });
    plan.relative_time = time;
    return plan;
  }

  // The leanest mode may pin more host memory than there is, where a faster mode still fits.
  bool fits() const {
    const int64_t tokens = std::max(trainer_.pass_tokens.value_or(0), request_.workload.longest_row);
    for (size_t index = 0; index < stages_.size(); ++index) {
      for (int64_t mode = last_mode_;; --mode) {
        if (mode < first_mode_) return false;
        const Stage stage =
            at_rung(index, tokens, chunk_sizes(tokens).back(), mode * stages_[index].setup.layers.size());
        if (!is_within_limit(stage)) return false;
        if (stage.budget.pinned <= request_.host_limit) break;
      }
    }
    return true;
  }

  // Dequantised layers come first, as each byte of them saves more work than a byte of activations does. Shards are
  // never kept, which would undo the sharding. A run that replays matmuls is short of memory, or was told to save it.
  void spend_idle_memory(Stage& stage, size_t index, const CacheSize& cache) const {
    const ModelSetup lean = stage.setup;
    const int64_t idle = stage.limit - stage.budget.peak();
    if (!on_gpu() || request_.shares_gpu || !lean.trains || lean.replays(lean.layers.first) ||
        idle < stage.limit / kIdleShare)
      return;
    const int64_t layer_bytes = dry_runs_[index].bytes_to_keep_a_layer();
    const int64_t dequantised = lean.shards > 1 ? 0 : std::min(idle / layer_bytes, lean.layers.size());
    const auto at = [&](int64_t rung) {
      Stage faster = at_rung(index, lean.micro_batch_tokens, lean.chunk_tokens, rung);
      if (cache.sequences > 0) set_cache(faster, cache);
      faster.setup.dequantised_layers = dequantised;
      faster.budget.model.dequantised = dequantised * layer_bytes;
      return faster;
    };
    int64_t high = 0;  // a rung that fits
    for (const Recompute mode : lean.recompute) high += mode_index(mode);
    stage = lowest_fitting((first_mode_ * lean.layers.size()) - 1, high, at);
  }

 private:
  bool on_gpu() const { return request_.setup.target == at::kCUDA; }

  // A rank's share of a step in 1, 2, 3, 4, 6, 9... micro-batches, down to the longest row.
  std::vector<int64_t> micro_batch_sizes() const {
    const Workload& work = request_.workload;
    if (trainer_.pass_tokens) return {std::max(*trainer_.pass_tokens, work.longest_row)};
    const auto rows = static_cast<double>(work.rows);
    const auto longest = static_cast<double>(work.longest_row - work.shared_prefix);
    const double share = std::min(rows * longest, (1.1 * rows * work.mean_row) + longest);
    std::vector<int64_t> sizes;
    for (int64_t micro_batches = 1; sizes.empty() || sizes.back() > work.longest_row;
         micro_batches += std::max<int64_t>(micro_batches / 2, 1)) {
      const auto tokens =
          work.shared_prefix + static_cast<int64_t>(std::ceil(share / static_cast<double>(micro_batches)));
      // Beyond this, a larger micro-batch gains less than a thousandth.
      if (static_cast<double>(tokens) > 1000 * overhead_tokens() && tokens > work.longest_row) continue;
      sizes.push_back(std::max(tokens, work.longest_row));
    }
    return sizes;
  }

  // Each size cuts the micro-batch evenly.
  static std::vector<int64_t> chunk_sizes(int64_t tokens) {
    std::vector<int64_t> sizes;
    for (const int64_t most : kChunkSizes) {
      const int64_t chunks = (tokens + most - 1) / most;
      const int64_t size = std::min(ops::round_up((tokens + chunks - 1) / chunks, 64), tokens);
      if (sizes.empty() || size < sizes.back()) sizes.push_back(size);
    }
    return sizes;
  }

  double overhead_tokens() const { return row_cost(request_.setup).per_micro_batch; }

  int64_t micro_batches(int64_t tokens) const {
    const Workload& work = request_.workload;
    const auto fit =
        std::max<int64_t>(static_cast<int64_t>(static_cast<double>(tokens - work.shared_prefix) / work.mean_row), 1);
    return (work.rows + fit - 1) / fit;
  }

  // A step's time, relative to that of its tokens alone.
  double cutting_time(int64_t tokens, int64_t chunk) const {
    const Workload& work = request_.workload;
    const auto count = static_cast<double>(micro_batches(tokens));
    const double chunks = std::ceil(static_cast<double>(tokens) / static_cast<double>(chunk));
    const auto [repeated, is_new] = repeated_tokens_.try_emplace(tokens);
    if (is_new && work.repeated_tokens) repeated->second = work.repeated_tokens(tokens);
    const double per_chunk = std::max(overhead_tokens() / 4, expert_overhead(request_.setup));
    const double overhead = (count * (overhead_tokens() + ((chunks - 1) * per_chunk))) + repeated->second;
    const double bubble = static_cast<double>(stages_.size() - 1) / count;
    return (1 + (overhead / (static_cast<double>(work.rows) * work.mean_row))) * (1 + bubble);
  }

  // Under fsdp a micro-batch of any size gathers every layer twice, and its offloaded activations cross the same link
  // twice. The transfers run beside the compute, so the longer of the two counts.
  double step_time(int64_t tokens, int64_t chunk, double layer_time, int64_t offloaded_bytes = 0) const {
    const Workload& work = request_.workload;
    const double bytes = gathered_bytes_ > 0 ? gathered_bytes_ + static_cast<double>(offloaded_bytes) : 0;
    const double gathering = static_cast<double>(micro_batches(tokens)) * bytes * tokens_per_byte_ /
                             (static_cast<double>(work.rows) * work.mean_row);
    return std::max(layer_time * cutting_time(tokens, chunk), gathering);
  }

  // The choices of gradient checkpointing form a ladder. Rung 0 recomputes nothing, and each further rung moves one
  // more layer, from the first on, to the next leaner mode.
  Stage at_rung(size_t index, int64_t tokens, int64_t chunk, int64_t rung) const {
    Stage stage = stages_[index];
    ModelSetup& setup = stage.setup;
    setup.micro_batch_tokens = tokens;
    setup.chunk_tokens = chunk;
    setup.recompute.assign(setup.architecture.depth(), Recompute::None);
    for (int64_t layer = 0, depth = setup.layers.size(); layer < depth; ++layer) {
      setup.recompute[setup.layers.first + layer] = kModes[(rung + depth - 1 - layer) / depth];
    }
    const auto [known, is_new] = budgets_.try_emplace({static_cast<int64_t>(index), tokens, chunk, rung});
    if (is_new)
      known->second =
          measure_budget(dry_runs_[index], setup, request_.workload, static_cast<int>(stages_.size() - index));
    stage.budget = known->second;
    return stage;
  }

  // The lowest rung that fits, starting with all layers in that mode.
  std::optional<Stage> fit_stage(size_t index, int64_t tokens, int64_t chunk, int64_t mode) const {
    const int64_t depth = stages_[index].setup.layers.size();
    const auto at = [&](int64_t rung) { return at_rung(index, tokens, chunk, rung); };
    for (int64_t uniform = mode; uniform <= last_mode_; ++uniform) {
      const int64_t high = uniform * depth;
      if (!is_within_limit(at(high))) continue;
      Stage stage = lowest_fitting(uniform == mode ? high : high - depth, high, at);
      if (stage.budget.pinned > request_.host_limit) break;
      return stage;
    }
    return std::nullopt;
  }

  std::optional<Candidate> fit(int64_t tokens, int64_t chunk, int64_t mode) const {
    Candidate candidate{{request_.mesh(), {}, micro_batches(tokens)}, 0};
    for (size_t index = 0; index < stages_.size(); ++index) {
      const std::optional<Stage> stage = fit_stage(index, tokens, chunk, mode);
      if (!stage) return std::nullopt;
      const ModelSetup& setup = stage->setup;
      double time = 0;
      for (int64_t layer = setup.layers.first; layer < setup.layers.end; ++layer) {
        time += kModeTimes[mode_index(setup.recompute[layer])] / static_cast<double>(setup.layers.size());
      }
      candidate.time = std::max(candidate.time, step_time(tokens, chunk, time, stage->budget.model.parked));
      candidate.plan.stages.push_back(*stage);
    }
    return candidate;
  }

  Stage leanest(size_t index, int64_t tokens) const {
    return at_rung(index, tokens, chunk_sizes(tokens).back(), last_mode_ * stages_[index].setup.layers.size());
  }

  // The longest row with which the stage would fit, to a multiple of 64; or 0.
  int64_t longest_fitting_row(size_t index) const {
    int64_t low = 0;
    for (int64_t high = (request_.workload.longest_row + 63) / 64; high - low > 1;) {
      PlanRequest shorter = request_;
      const int64_t middle = (low + high) / 2;
      shorter.workload.longest_row = 64 * middle;
      const Stage stage = Planner(shorter).leanest(index, 64 * middle);
      (stage.budget.peak() <= stage.limit && stage.budget.pinned <= request_.host_limit ? low : high) = middle;
    }
    return 64 * low;
  }

  [[noreturn]] void refuse() const {
    size_t index = 0;
    while (index + 1 < stages_.size() &&
           fit_stage(index, micro_batch_sizes().back(), chunk_sizes(micro_batch_sizes().back()).back(), last_mode_))
      ++index;
    const Stage stage = leanest(index, micro_batch_sizes().back());
    const bool device_full = stage.budget.peak() > stage.limit;
    std::vector<std::string> fixes = {
        device_full ? fmt::format("a memory limit of {} MiB", (stage.budget.peak() >> 20) + 1)
                    : fmt::format("{} of free host memory for each rank", format_bytes(stage.budget.pinned))};
    if (const int64_t row = request_.advise ? 0 : longest_fitting_row(index); row > 0) {
      fixes.push_back(fmt::format("preprocessing.global_max_sequence_length: {}", row));
    }
    const std::string advice =
        request_.advise ? request_.advise(request_)
                        : fmt::format("These would lower the need: {}more GPUs.",
                                      request_.setup.quantization || request_.setup.architecture.stored_packing
                                          ? ""
                                          : "quantization.bits: 4; ");
    throw MachineError(
        "the run does not fit in memory{}: with rows of up to {} tokens it needs {} ({} of weights), and may use {}.\n"
        "  {}\n  It would fit with {}.",
        stages_.size() > 1 ? fmt::format(" on rank {}", index) : "", request_.workload.longest_row,
        format_bytes(stage.budget.peak()), format_bytes(stage.budget.model.weights), format_bytes(stage.limit), advice,
        join(fixes, ", or with "));
  }

  const PlanRequest& request_;
  const TrainerConfig& trainer_;
  std::vector<Stage> stages_;
  mutable std::deque<DryRun> dry_runs_;                       // by stage
  mutable std::map<std::array<int64_t, 4>, Budget> budgets_;  // by the arguments of at_rung
  mutable std::map<int64_t, double> repeated_tokens_;         // by the size of a micro-batch
  int64_t first_mode_;
  int64_t last_mode_;
  double gathered_bytes_;   // from other ranks, in one forward or backward pass
  double tokens_per_byte_;  // that could be computed while a gathered byte arrives
};

std::map<Recompute, int64_t> count_modes(const ModelSetup& setup) {
  std::map<Recompute, int64_t> counts;
  for (int64_t layer = setup.layers.first; layer < setup.layers.end; ++layer) ++counts[setup.recompute[layer]];
  return counts;
}

}  // namespace

int64_t Plan::peak() const {
  int64_t most = 0;
  for (const Stage& stage : stages) most = std::max(most, stage.budget.peak());
  return most;
}

Recompute Plan::heaviest_recompute() const {
  Recompute heaviest = Recompute::None;
  for (const Stage& stage : stages) heaviest = std::max(heaviest, std::ranges::max(stage.setup.recompute));
  return heaviest;
}

// The KV cache grows from one sequence's into the activations' memory, and then into what the limit leaves.
// What is still idle goes to speed.
Plan make_plan(const PlanRequest& request) {
  const Planner planner(request);
  Plan plan = planner.best();
  plan.cache = request.workload.cache;
  if (plan.cache.sequences > 0) {
    for (const auto& [setup, budget, limit] : plan.stages) {
      const int64_t room =
          budget.model.activations(budget.in_flight) - budget.model.forward_only + (limit - budget.peak());
      plan.cache = fit_cache(setup, plan.cache, room);
    }
    for (Stage& stage : plan.stages) set_cache(stage, plan.cache);
  }
  for (size_t index = 0; index < plan.stages.size(); ++index) {
    planner.spend_idle_memory(plan.stages[index], index, plan.cache);
  }
  return plan;
}

bool fits(const PlanRequest& request) { return Planner(request).fits(); }

// The rates of matmuls are estimates, for a usual card of each architecture. A CPU's link is its rendezvous store.
double gather_cost(const Hardware& hardware, const ModelSetup& setup, std::optional<double> rate) {
  constexpr double kPcieRate = 10e9;
  if (!hardware.gpu) return 100e9 / 100e6;
  const std::map<int, double> teraflops = {{0, 30}, {80, 230}, {86, 80}, {89, 120}, {90, 650}, {100, 1400}, {110, 200}};
  double operations = 1e12 * std::prev(teraflops.upper_bound(hardware.compute_capability))->second;
  if (setup.fp8) operations *= 1.7;
  if (setup.dtype == at::kFloat) operations /= 8;
  return operations / rate.value_or(kPcieRate);
}

// In multiply-adds: 2 a weight, forward and backward; 7 a key and channel in attention, at about half the speed.
// Whatever its size, a micro-batch dequantises the weights and launches kernels.
RowCost row_cost(const ModelSetup& setup) {
  const Architecture& model = setup.architecture;
  const auto layer = static_cast<double>(model.active_parameters_in_layers()) / static_cast<double>(model.depth());
  int64_t query_widths = 0;
  for (int64_t index = 0; index < model.depth(); ++index) {
    if (const AttentionSpec* attention = model.attention(index)) query_widths += model.heads * attention->head_size;
  }
  return {static_cast<double>(model.vocabulary * model.hidden) / (layer * static_cast<double>(model.depth())),
          7.0 * static_cast<double>(query_widths) / (layer * static_cast<double>(model.depth())),
          (setup.target == at::kCUDA ? 1e6 / static_cast<double>(model.hidden) : 40) + expert_overhead(setup)};
}

OrderedJson plan_to_json(const Plan& plan) {
  OrderedJson stages = OrderedJson::array();
  for (const auto& [setup, budget, limit] : plan.stages) {
    OrderedJson modes;
    for (const auto& [mode, layers] : count_modes(setup)) modes[name_of(mode)] = layers;
    stages.push_back({{"layers", {setup.layers.first, setup.layers.end - 1}},
                      {"recompute", modes},
                      {"dequantised_layers", setup.dequantised_layers},
                      {"passes_in_flight", budget.in_flight},
                      {"weights_gib", gibibytes(budget.model.weights)},
                      {"activations_gib", gibibytes(budget.activations)},
                      {"pinned_host_gib", gibibytes(budget.pinned)},
                      {"peak_memory_gib", gibibytes(budget.peak())},
                      {"limit_gib", gibibytes(limit)}});
  }
  OrderedJson json = {{"recompute", name_of(plan.heaviest_recompute())},
                      {"pass_tokens", plan.micro_batch_tokens()},
                      {"chunk_tokens", plan.stages.front().setup.chunk_tokens},
                      {"peak_memory_gib", gibibytes(plan.peak())},
                      {"replicas", plan.mesh.replicas},
                      {"stages", stages}};
  if (plan.cache.sequences > 0) json["kv_cache_tokens"] = plan.cache.tokens;
  return json;
}

std::string describe_plan(const Plan& plan) {
  std::string text = fmt::format("plan, for each rank: a step takes about {} micro-batch{} of up to {} tokens",
                                 plan.micro_batches, plan.micro_batches == 1 ? "" : "es", plan.micro_batch_tokens());
  if (const Mesh& mesh = plan.mesh; mesh.replicas > 1 && mesh.replica_ranks() > 1) {
    text += fmt::format("\n  {} replicas of {} {} each, between which only the adapter's gradient travels",
                        mesh.replicas, mesh.replica_ranks(), mesh.stages > 1 ? "stages" : "shards");
  }
  for (const auto& [setup, budget, limit] : plan.stages) {
    std::vector<std::string> modes;
    for (const auto& [mode, layers] : count_modes(setup))
      modes.push_back(fmt::format("{} ({} layer{})", name_of(mode), layers, layers == 1 ? "" : "s"));
    const int64_t rest = budget.peak() - budget.model.weights - budget.model.dequantised - budget.activations;
    text += fmt::format(
        "\n  layers {} to {}: gradient checkpointing {}; predicted peak memory {} of {} (weights {}, activations {}, "
        "other {})",
        setup.layers.first, setup.layers.end - 1, join(modes), format_bytes(budget.peak()), format_bytes(limit),
        format_bytes(budget.model.weights), format_bytes(budget.activations), format_bytes(rest));
    if (const int64_t layers = setup.dequantised_layers; layers > 0) {
      text += fmt::format("; {} of that keeps {} layer{} dequantised", format_bytes(budget.model.dequantised), layers,
                          layers == 1 ? "" : "s");
    }
    if (budget.pinned > 0 && budget.model.parked > 0)
      text += fmt::format("; {} offloaded to host memory", format_bytes(budget.pinned));
  }
  if (plan.cache.sequences > 0) {
    text += fmt::format(
        "\n  generation: up to {} answers at once, in a KV cache of {} tokens that reuses the activations' memory",
        plan.cache.sequences, plan.cache.tokens);
  }
  return text;
}

}  // namespace finetune
