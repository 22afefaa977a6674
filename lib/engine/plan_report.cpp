#include <fmt/format.h>

#include <map>

#include "base/strings.h"
#include "config/names.h"
#include "engine/plan.h"

namespace finetune {
namespace {

std::map<Recompute, int64_t> count_modes(const ModelSetup& setup) {
  std::map<Recompute, int64_t> counts;
  for (int64_t layer = setup.layers.first; layer < setup.layers.end; ++layer) ++counts[setup.recompute[layer]];
  return counts;
}

}  // namespace

OrderedJson plan_to_json(const Plan& plan) {
  OrderedJson stages = OrderedJson::array();
  for (const auto& [setup, budget, limit] : plan.stages) {
    OrderedJson modes;
    for (const auto& [mode, layers] : count_modes(setup)) modes[name_of(mode)] = layers;
    stages.push_back({{"layers", {setup.layers.first, setup.layers.end - 1}},
                      {"recompute", modes},
                      {"passes_in_flight", budget.slots},
                      {"weights_gib", gibibytes(budget.model.weights)},
                      {"activations_gib", gibibytes(budget.activations)},
                      {"pinned_host_gib", gibibytes(budget.pinned)},
                      {"peak_memory_gib", gibibytes(budget.peak())},
                      {"limit_gib", gibibytes(limit)}});
  }
  return {{"recompute", name_of(plan.heaviest_recompute())},
          {"pass_tokens", plan.pass_tokens()},
          {"chunk_tokens", plan.stages.front().setup.chunk_tokens},
          {"peak_memory_gib", gibibytes(plan.peak())},
          {"stages", stages}};
}

std::string describe_plan(const Plan& plan) {
  std::string text =
      fmt::format("plan: passes of up to {} tokens, about {} an update", plan.pass_tokens(), plan.passes);
  for (const auto& [setup, budget, limit] : plan.stages) {
    std::vector<std::string> modes;
    for (const auto& [mode, layers] : count_modes(setup))
      modes.push_back(fmt::format("{} in {}", name_of(mode), layers));
    const int64_t rest = budget.peak() - budget.model.weights - budget.activations;
    text += fmt::format("\n  layers {} to {}: recompute {}; peak {} of {} (weights {}, activations {}, other {})",
                        setup.layers.first, setup.layers.end - 1, join(modes), format_bytes(budget.peak()),
                        format_bytes(limit), format_bytes(budget.model.weights), format_bytes(budget.activations),
                        format_bytes(rest));
    if (budget.pinned > 0 && budget.model.parked > 0)
      text += fmt::format("; {} on the host", format_bytes(budget.pinned));
  }
  return text;
}

}  // namespace finetune
