// A plan as JSON and as text.

#include "base/strings.h"
#include "engine/plan.h"

namespace finetune {
namespace {

std::map<Recompute, int64_t> count_modes(const ModelSetup& setup) {
  std::map<Recompute, int64_t> counts;
  for (int64_t layer = setup.layers.first; layer < setup.layers.end; ++layer) ++counts[setup.recompute[layer]];
  return counts;
}

std::string count_layers(int64_t layers) { return fmt::format("{} layer{}", layers, layers == 1 ? "" : "s"); }

std::string describe_stage(const Stage& stage) {
  const auto& [setup, budget, limit] = stage;
  std::vector<std::string> modes;
  for (const auto& [mode, layers] : count_modes(setup))
    modes.push_back(fmt::format("{} ({})", name_of(mode), count_layers(layers)));
  const int64_t rest = budget.peak() - budget.model.base - budget.model.dequantised - budget.activations;
  std::string text = fmt::format(
      "layers {} to {}: gradient checkpointing {}; predicted peak memory {} of {} (weights {}, activations {}, "
      "other {})",
      setup.layers.first, setup.layers.end - 1, join(modes), format_bytes(budget.peak()), format_bytes(limit),
      format_bytes(budget.model.base), format_bytes(budget.activations), format_bytes(rest));
  if (setup.dequantised_layers > 0) {
    text += fmt::format("; {} of that keeps {} dequantised", format_bytes(budget.model.dequantised),
                        count_layers(setup.dequantised_layers));
  }
  if (budget.tower > 0) {
    text += fmt::format("; the vision tower takes {} {}", format_bytes(budget.tower),
                        budget.tower_stays ? "of that" : "before the decoder loads");
  }
  if (budget.offloaded > 0) text += fmt::format("; {} offloaded to host memory", format_bytes(budget.offloaded));
  if (setup.streamed_layers > 0) {
    text += fmt::format("; {} ({}) streamed from host memory", count_layers(setup.streamed_layers),
                        format_bytes(budget.model.streamed));
  }
  return text;
}

}  // namespace

OrderedJson plan_to_json(const Plan& plan) {
  OrderedJson stages = OrderedJson::array();
  for (const auto& [setup, budget, limit] : plan.stages) {
    OrderedJson modes;
    for (const auto& [mode, layers] : count_modes(setup)) modes[name_of(mode)] = layers;
    stages.push_back({{"layers", {setup.layers.first, setup.layers.end - 1}},
                      {"recompute", modes},
                      {"dequantised_layers", setup.dequantised_layers},
                      {"streamed_layers", setup.streamed_layers},
                      {"streamed_gib", gibibytes(budget.model.streamed)},
                      {"passes_in_flight", budget.in_flight},
                      {"weights_gib", gibibytes(budget.model.base)},
                      {"activations_gib", gibibytes(budget.activations)},
                      {"pinned_host_gib", gibibytes(budget.pinned())},
                      {"peak_memory_gib", gibibytes(budget.peak())},
                      {"limit_gib", gibibytes(limit)}});
    if (budget.tower > 0)
      stages.back().update({{"tower_gib", gibibytes(budget.tower)}, {"tower_stays", budget.tower_stays}});
  }
  OrderedJson json = {{"recompute", name_of(plan.heaviest_recompute())},
                      {"pass_tokens", plan.micro_batch_tokens()},
                      {"chunk_tokens", plan.stages.front().setup.chunk_tokens},
                      {"peak_memory_gib", gibibytes(plan.peak())},
                      {"host_memory_gib", gibibytes(plan.host_bytes)},
                      {"replicas", plan.mesh.replicas},
                      {"stages", stages}};
  if (const auto& streaming = plan.streaming) {
    json["streaming"] = {{"assumed_gb_per_s", streaming->rate / 1e9},
                         {"copy_s_per_pass", streaming->seconds},
                         {"estimated_slowdown", streaming->slowdown}};
  }
  if (plan.cache.sequences > 0) json["kv_cache_tokens"] = plan.cache.tokens;
  return json;
}

std::string describe_streaming(const Plan& plan) {
  const auto& [rate, seconds, slowdown] = *plan.streaming;
  std::string text =
      fmt::format("streaming: at an assumed {:.0f} GB/s, a pass copies layers for {:.2g} s", rate / 1e9, seconds);
  if (plan.stages.front().setup.trains) {
    text += slowdown < 1.005 ? ", which is estimated to hide behind the computing"
                             : fmt::format(", which makes a step an estimated {:.2f} times as long", slowdown);
  }
  if (plan.cache.sequences > 0 || !plan.stages.front().setup.trains)
    text += "; each generated token waits for that copy";
  return text;
}

std::string describe_plan(const Plan& plan) {
  std::string text = fmt::format("plan, for each rank: a step takes about {} micro-batch{} of up to {} tokens",
                                 plan.micro_batches, plan.micro_batches == 1 ? "" : "es", plan.micro_batch_tokens());
  if (const Mesh& mesh = plan.mesh; mesh.replicas > 1 && mesh.replica_ranks() > 1) {
    text += fmt::format("\n  {} replicas of {} {} each, between which only the adapter's gradient travels",
                        mesh.replicas, mesh.replica_ranks(), mesh.stages > 1 ? "stages" : "shards");
  }
  for (const Stage& stage : plan.stages) text += "\n  " + describe_stage(stage);
  if (plan.streaming) text += "\n  " + describe_streaming(plan);
  if (plan.streaming || std::ranges::any_of(plan.stages, [](const Stage& stage) { return stage.budget.offloaded > 0; }))
    text += fmt::format("\n  host memory: {} for all the ranks of a machine", format_bytes(plan.host_bytes));
  if (plan.cache.sequences > 0) {
    text += fmt::format(
        "\n  generation: up to {} answers at once, in a KV cache of {} tokens that reuses the activations' memory",
        plan.cache.sequences, plan.cache.tokens);
  }
  return text;
}

}  // namespace finetune
