#include "engine/plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>

#include "base/error.h"
#include "base/strings.h"
#include "config/config.h"
#include "dist/protocol.h"
#include "engine/step_time.h"
#include "engine/streamer.h"

namespace finetune {
namespace {

constexpr std::array<int64_t, 3> kChunkSizes = {8192, 2048, 512};
constexpr double kNearlyAsFast = 1.02;
constexpr double kNearlyAsFastStreamed = 1.05;  // where the leaner plan leaves the host more memory
constexpr double kWorthStreaming = 1.1;         // streaming takes the host's memory, and its speed is only estimated
constexpr std::array kStreamedShares = {1.0, 0.5, 0.25};  // the most that a search streams, of a stage's layers
constexpr int64_t kIdleShare = 6;  // a limit is tight if the leanest plan leaves less than a sixth of it idle

void set_cache(Stage& stage, const CacheSize& cache) {
  Budget& budget = stage.budget;
  budget.activations -= budget.model.activations(budget.in_flight);
  budget.model.cache = cache_bytes(stage.setup, cache);
  budget.activations += budget.model.activations(budget.in_flight);
}

// at(rung) for the lowest rung above `low` that fits; see Planner::at_rung. The rung `high` is known to fit.
template <typename At>
Stage lowest_fitting(int64_t low, int64_t high, At at) {
  while (high - low > 1) {
    const int64_t rung = (low + high) / 2;
    (at(rung).fits() ? high : low) = rung;
  }
  return at(high);
}

// Of the plans that are nearly as fast as the fastest, the one that is least by `size`.
template <typename Size>
Plan leanest_of_fastest(std::vector<Plan> plans, double nearly, Size size) {
  const double fastest = std::ranges::min(plans, {}, &Plan::relative_time).relative_time;
  std::erase_if(plans, [&](const Plan& plan) { return plan.relative_time > fastest * nearly; });
  return std::ranges::min(plans, {}, size);
}

class Planner {
 public:
  explicit Planner(const PlanRequest& request)
      : request_(request), trainer_(request.config.trainer), stages_(split_into_stages(request)), time_(request) {
    for (const Stage& stage : stages_) dry_runs_.emplace_back(stage.setup, request.adapter);
    const bool chosen = trainer_.recompute != Recompute::Auto;
    const Recompute fastest = trainer_.enable_gradient_checkpointing ? Recompute::Full : Recompute::None;
    const Recompute leanest = on_gpu() ? Recompute::Offload : Recompute::Full;
    first_mode_ = mode_index(chosen ? trainer_.recompute : fastest);
    last_mode_ = mode_index(chosen ? trainer_.recompute : leanest);
  }

  // A model that decodes streams only if it must, as each token would wait for the copies.
  Plan best() const {
    std::vector<Plan> plain;  // with no more layers streamed than the request demands
    std::vector<Plan> streaming;
    double fastest = INFINITY;
    search(0, fastest, plain);
    const bool decodes = !request_.setup.trains || request_.workload.cache.sequences > 0;
    if (streamer(0).has_choice() && (plain.empty() || !decodes)) {
      fastest /= kWorthStreaming * kNearlyAsFastStreamed;
      for (const double share : kStreamedShares) search(share, fastest, streaming);
    }
    if (!streaming.empty()) return leanest_of_fastest(streaming, kNearlyAsFastStreamed, &Plan::host_bytes);
    if (!plain.empty()) return leanest_of_fastest(plain, kNearlyAsFast, &Plan::peak);
    refuse();
  }

  bool fits() const {
    return thriftiest(std::max(trainer_.pass_tokens.value_or(0), request_.workload.longest_row)).second;
  }

  Streamer streamer(size_t index) const { return {request_, index, dry_runs_[index].layer_sizes()}; }

  // Sets what follows from the plan's stages.
  void summarise(Plan& plan) const {
    double time = 0;
    double resident_time = 0;
    int64_t streamed = 0;
    plan.relative_time = 0;
    for (const Stage& stage : plan.stages) {
      time = std::max(time, time_.of(stage));
      resident_time = std::max(resident_time, time_.without_streaming(stage));
      streamed = std::max(streamed, stage.budget.model.streamed);
      plan.relative_time = std::max(plan.relative_time, time_.cautious(stage));
    }
    plan.host_bytes = 0;
    for (const Host& host : request_.hosts) plan.host_bytes = std::max(plan.host_bytes, plan.bytes_on(host));
    const double rate = request_.rates.host_link;
    if (streamed > 0) plan.streaming = {rate, static_cast<double>(streamed) / rate, time / resident_time};
  }

  // Dequantised layers come first, as each byte of them saves more work than a byte of activations does. Shards are
  // never kept, which would undo the sharding. A run that replays matmuls is short of memory, or was told to save it.
  void spend_idle_memory(Stage& stage, size_t index, const CacheSize& cache) const {
    const ModelSetup lean = stage.setup;
    const int64_t idle = stage.idle_bytes();
    if (!on_gpu() || request_.shares_gpu || !lean.trains || lean.replays(lean.layers.first) ||
        lean.streamed_layers > 0 || idle < stage.limit / kIdleShare)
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

  // Adds the plans that fit and are nearly as fast as `fastest`, which it lowers.
  void search(double streamed_share, double& fastest, std::vector<Plan>& plans) const {
    const double nearly = streamed_share > 0 ? kNearlyAsFastStreamed : kNearlyAsFast;
    for (const int64_t tokens : micro_batch_sizes()) {
      for (const int64_t chunk : chunk_sizes(tokens)) {
        for (int64_t mode = first_mode_; mode <= last_mode_; ++mode) {
          if (time_.least(tokens, chunk, mode) > fastest * nearly) break;
          std::optional<Plan> plan = fit(tokens, chunk, mode, streamed_share);
          if (!plan) break;
          if (plan->host_shortage(request_.hosts).bytes > 0 || plan->relative_time > fastest * nearly) continue;
          fastest = std::min(fastest, plan->relative_time);
          plans.push_back(*std::move(plan));
        }
      }
    }
  }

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
      if (static_cast<double>(tokens) > 1000 * time_.overhead_tokens() && tokens > work.longest_row) continue;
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

  // The choices of gradient checkpointing form a ladder. Rung 0 recomputes nothing, and each further rung moves one
  // more layer, from the first on, to the next leaner mode.
  Stage at_rung(size_t index, int64_t tokens, int64_t chunk, int64_t rung) const {
    Stage stage = stages_[index];
    ModelSetup& setup = stage.setup;
    setup.micro_batch_tokens = tokens;
    setup.chunk_tokens = chunk;
    setup.recompute.assign(setup.architecture.depth(), Recompute::None);
    for (int64_t layer = 0, depth = setup.layers.size(); layer < depth; ++layer) {
      setup.recompute[setup.layers.first + layer] = kRecomputeModes[(rung + depth - 1 - layer) / depth];
    }
    const auto [known, is_new] = budgets_.try_emplace({static_cast<int64_t>(index), tokens, chunk, rung});
    if (is_new)
      known->second =
          measure_budget(dry_runs_[index], setup, request_.workload, static_cast<int>(stages_.size() - index));
    stage.budget = known->second;
    return stage;
  }

  // The lowest rung that fits, starting with all layers in that mode.
  std::optional<Stage> fit_stage(size_t index, int64_t tokens, int64_t chunk, int64_t mode, double share) const {
    const int64_t depth = stages_[index].setup.layers.size();
    const auto at = [&](int64_t rung) { return streamer(index).as_needed(at_rung(index, tokens, chunk, rung), share); };
    for (int64_t uniform = mode; uniform <= last_mode_; ++uniform) {
      const int64_t high = uniform * depth;
      if (at(high).fits()) return lowest_fitting(uniform == mode ? high : high - depth, high, at);
    }
    return std::nullopt;
  }

  // A plan that fits the devices, though perhaps not the hosts.
  std::optional<Plan> fit(int64_t tokens, int64_t chunk, int64_t mode, double streamed_share) const {
    Plan plan{request_.mesh(), {}, time_.micro_batches(tokens)};
    for (size_t index = 0; index < stages_.size(); ++index) {
      std::optional<Stage> stage = fit_stage(index, tokens, chunk, mode, streamed_share);
      if (!stage) return std::nullopt;
      plan.stages.push_back(*std::move(stage));
    }
    summarise(plan);
    return plan;
  }

  // Of the plans with the smallest chunks that fit the devices, the one that asks least of the hosts; and whether that
  // plan fits the hosts too. The leanest mode may pin more host memory than a faster one.
  std::pair<std::optional<Plan>, bool> thriftiest(int64_t tokens) const {
    std::optional<Plan> least;
    for (int64_t mode = last_mode_; mode >= first_mode_; --mode) {
      for (const double share : {1.0, 0.0}) {
        const std::optional<Plan> plan = fit(tokens, chunk_sizes(tokens).back(), mode, share);
        if (!plan && !least) return {};
        if (plan && plan->host_shortage(request_.hosts).bytes == 0) return {plan, true};
        if (plan && (!least || plan->host_shortage(request_.hosts).bytes < least->host_shortage(request_.hosts).bytes))
          least = plan;
      }
    }
    return {least, false};
  }

  // The longest row with which the run would fit, to a multiple of 64; or 0.
  int64_t longest_fitting_row() const {
    int64_t low = 0;
    for (int64_t high = (request_.workload.longest_row + 63) / 64; high - low > 1;) {
      PlanRequest shorter = request_;
      const int64_t middle = (low + high) / 2;
      shorter.workload.longest_row = 64 * middle;
      (Planner(shorter).thriftiest(64 * middle).second ? low : high) = middle;
    }
    return 64 * low;
  }

  // What is short, and how much of it would do.
  std::pair<std::string, std::string> describe_shortage() const {
    const int64_t tokens = micro_batch_sizes().back();
    const int64_t longest = request_.workload.longest_row;
    if (const std::optional<Plan> plan = thriftiest(tokens).first) {
      const auto [host, lack] = plan->host_shortage(request_.hosts);
      return {
          fmt::format("host memory: with rows of up to {} tokens it needs {} on the machine of {}, and may use {}",
                      longest, format_bytes(host->limit + lack), name_ranks(host->ranks), format_bytes(host->limit)),
          fmt::format("{} more of free host memory", format_bytes(lack * 100 / kUsableHostPercent))};
    }
    for (size_t index = 0;; ++index) {
      const int64_t leanest = last_mode_ * stages_[index].setup.layers.size();
      const Stage stage = streamer(index).as_needed(at_rung(index, tokens, chunk_sizes(tokens).back(), leanest), 1);
      if (stage.fits() && index + 1 < stages_.size()) continue;
      const Budget& budget = stage.budget;
      return {
          fmt::format("memory{}: with rows of up to {} tokens it needs {} ({} of weights{}{}), and may use {}",
                      stages_.size() > 1 ? fmt::format(" on rank {}", index) : "", longest, format_bytes(budget.peak()),
                      format_bytes(budget.model.base),
                      budget.model.streamed > 0 ? ", besides those streamed from host memory" : "",
                      budget.tower > 0 ? fmt::format("; the vision tower takes {}", format_bytes(budget.tower)) : "",
                      format_bytes(stage.limit)),
          fmt::format("a memory limit of {} MiB", (budget.peak() >> 20) + 1)};
    }
  }

  [[noreturn]] void refuse() const {
    auto [shortage, fixes] = describe_shortage();
    if (const int64_t row = request_.advise ? 0 : longest_fitting_row(); row > 0)
      fixes += fmt::format(", or with preprocessing.global_max_sequence_length: {}", row);
    const bool quantised = request_.setup.quantization || request_.setup.architecture.stored_packing;
    const std::string advice = request_.advise ? request_.advise(request_)
                                               : fmt::format("These would lower the need: {}more GPUs.",
                                                             quantised ? "" : "quantization.bits: 4; ");
    throw MachineError("the run does not fit in {}.\n  {}\n  It would fit with {}.", shortage, advice, fixes);
  }

  const PlanRequest& request_;
  const TrainerConfig& trainer_;
  std::vector<Stage> stages_;
  StepTime time_;
  mutable std::deque<DryRun> dry_runs_;                       // by stage
  mutable std::map<std::array<int64_t, 4>, Budget> budgets_;  // by the arguments of at_rung
  int64_t first_mode_;
  int64_t last_mode_;
};

}  // namespace

int64_t Plan::peak() const {
  int64_t most = 0;
  for (const Stage& stage : stages) most = std::max(most, stage.budget.peak());
  return most;
}

int64_t Plan::bytes_on(const Host& host) const {
  int64_t total = 0;
  for (const int rank : host.ranks) total += stage_of(rank).budget.on_host(rank);
  return total;
}

HostShortage Plan::host_shortage(const std::vector<Host>& hosts) const {
  HostShortage worst;
  for (const Host& host : hosts) {
    if (const int64_t bytes = bytes_on(host) - host.limit; bytes > worst.bytes) worst = {&host, bytes};
  }
  return worst;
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
  for (size_t index = 0; index < plan.stages.size(); ++index) planner.streamer(index).make_room_for_cache(plan);
  planner.summarise(plan);
  plan.cache = request.workload.cache;
  if (plan.cache.sequences > 0) {
    for (const Stage& stage : plan.stages) plan.cache = fit_cache(stage.setup, plan.cache, stage.room_for_cache());
    for (Stage& stage : plan.stages) set_cache(stage, plan.cache);
  }
  for (size_t index = 0; index < plan.stages.size(); ++index) {
    planner.spend_idle_memory(plan.stages[index], index, plan.cache);
  }
  return plan;
}

bool fits(const PlanRequest& request) { return Planner(request).fits(); }

}  // namespace finetune
