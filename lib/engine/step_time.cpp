#include "engine/step_time.h"

#include <cmath>

namespace finetune {
namespace {

// A layer's time in each of kRecomputeModes. The times follow from the work that each repeats.
constexpr std::array kModeTimes = {1.0, 1.015, 1.29, 1.32};

// Every chunk dequantises every expert, and leaves each one's last tile half empty. That is put at the work of so many
// slots for each expert, and returned in tokens.
double expert_overhead(const ModelSetup& setup) {
  const Architecture& model = setup.architecture;
  const double slots = setup.target == at::kCUDA ? 64 : 16;
  const auto active = static_cast<double>(model.active_parameters_in_layers());
  return slots * (static_cast<double>(model.parameters_in_layers()) - active) / active;
}

}  // namespace

StepTime::StepTime(const PlanRequest& request)
    : request_(request), overhead_tokens_(row_cost(request.setup).per_micro_batch) {
  if (const int shards = request.mesh().shards; shards > 1) {
    const int64_t layers = FrozenLayer::mean_size(request.setup) * request.setup.architecture.depth();
    gathered_bytes_ = static_cast<double>(layers) * (1 - (1.0 / shards));
  }
}

int64_t StepTime::micro_batches(int64_t tokens) const {
  const Workload& work = request_.workload;
  const auto fit =
      std::max<int64_t>(static_cast<int64_t>(static_cast<double>(tokens - work.shared_prefix) / work.mean_row), 1);
  return (work.rows + fit - 1) / fit;
}

double StepTime::cautious(const Stage& stage) const {
  return ((of(stage) + of(stage, request_.rates.host_link / 2)) / 2) + sampling(stage);
}

// Each token of an answer waits for all the streamed layers.
double StepTime::sampling(const Stage& stage) const {
  const Config& config = request_.config;
  if (!stage.setup.trains || !config.trainer.samples_answers()) return 0;
  const int64_t tokens = stage.setup.micro_batch_tokens;
  const double bytes =
      static_cast<double>(stage.budget.model.streamed) * static_cast<double>(config.generation.max_new_tokens.value());
  return transfer(tokens, bytes, request_.rates.host_link) / static_cast<double>(2 * micro_batches(tokens));
}

double StepTime::least(int64_t tokens, int64_t chunk, int64_t mode) const {
  return std::max(kModeTimes[mode] * cutting(tokens, chunk), transfer(tokens, gathered_bytes_, request_.rates.gather));
}

// Transfers run beside the compute, so the longer of the two counts. A micro-batch of any size fetches its layers
// twice. Its backward pass has the recomputing to hide behind, but also brings back the offloaded activations. Under
// fsdp, all of that shares one link with the gathers.
double StepTime::of(const Stage& stage, double host_link) const {
  const ModelSetup& setup = stage.setup;
  const int64_t tokens = setup.micro_batch_tokens;
  const double streamed = std::isinf(host_link) ? 0 : static_cast<double>(stage.budget.model.streamed);
  const double from_host = streamed + static_cast<double>(stage.budget.model.parked);
  double layer_time = 0;
  for (int64_t layer = setup.layers.first; layer < setup.layers.end; ++layer)
    layer_time += kModeTimes[mode_index(setup.recompute[layer])] / static_cast<double>(setup.layers.size());
  const double forward = cutting(tokens, setup.chunk_tokens);
  double time = layer_time * forward;
  if (streamed > 0) {
    const double share = static_cast<double>(setup.layers.size()) / static_cast<double>(setup.architecture.depth());
    const auto copying = [&](double bytes) { return transfer(tokens, bytes / share, host_link) * bubble(tokens); };
    time = (std::max(forward, copying(streamed)) + std::max((2 * time) - forward, copying(from_host))) / 2;
  }
  if (gathered_bytes_ == 0) return time;
  return std::max(time, transfer(tokens, gathered_bytes_ + from_host, request_.rates.gather));
}

// What micro-batches, chunks and a pipeline's bubble multiply the time by.
double StepTime::cutting(int64_t tokens, int64_t chunk) const {
  const Workload& work = request_.workload;
  const auto count = static_cast<double>(micro_batches(tokens));
  const double chunks = std::ceil(static_cast<double>(tokens) / static_cast<double>(chunk));
  const auto [repeated, is_new] = repeated_tokens_.try_emplace(tokens);
  if (is_new && work.repeated_tokens) repeated->second = work.repeated_tokens(tokens);
  const double per_chunk = std::max(overhead_tokens_ / 4, expert_overhead(request_.setup));
  const double overhead = (count * (overhead_tokens_ + ((chunks - 1) * per_chunk))) + repeated->second;
  return (1 + (overhead / (static_cast<double>(work.rows) * work.mean_row))) * bubble(tokens);
}

double StepTime::bubble(int64_t tokens) const {
  return 1 + ((request_.mesh().stages - 1) / static_cast<double>(micro_batches(tokens)));
}

// The time of those bytes for each micro-batch, relative to that of a forward pass over all the step's tokens. There a
// token costs 2 operations a weight.
double StepTime::transfer(int64_t tokens, double bytes, double rate) const {
  const Workload& work = request_.workload;
  const double operations = static_cast<double>(2 * request_.setup.architecture.active_parameters_in_layers()) *
                            static_cast<double>(work.rows) * work.mean_row;
  return static_cast<double>(micro_batches(tokens)) * bytes / rate * request_.rates.operations / operations;
}

// The rates are estimates, for a usual card of each architecture: 16 lanes of PCIe 3, 4 or 5 give it some two thirds of
// their nominal rate. A CPU's link to other ranks is its rendezvous store.
Rates estimate_rates(const Hardware& hardware, const ModelSetup& setup, std::optional<double> gather_rate) {
  constexpr double kGatherOverPcie = 10e9;
  if (!hardware.gpu) return {.operations = 100e9, .gather = 100e6};
  const auto of_card = [&](const std::map<int, double>& by_capability) {
    return std::prev(by_capability.upper_bound(hardware.compute_capability))->second;
  };
  double operations = 1e12 * of_card({{0, 30}, {80, 230}, {86, 80}, {89, 120}, {90, 650}, {100, 1400}, {110, 200}});
  if (setup.fp8) operations *= 1.7;
  if (setup.dtype == at::kFloat) operations /= 8;
  return {operations, gather_rate.value_or(kGatherOverPcie), 1e9 * of_card({{0, 10}, {80, 20}, {90, 40}})};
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

}  // namespace finetune
