#include "engine/dry_run.h"

#include <algorithm>

namespace finetune {

// Such a layer takes the same scratch space, so only what it keeps need be counted.
bool Rehearsal::repeats_the_last(int64_t layer) const {
  const ModelSetup& setup = model_.setup_;
  const int64_t local = layer - setup.layers.first;
  if (local < 2 || layer + 1 == setup.layers.end || setup.recompute[layer] != setup.recompute[layer - 1]) return false;
  const auto shape = [](const ops::LoraModule& module) { return std::pair{module.first_out, module.rank()}; };
  return std::ranges::all_of(kProjections, [&](Projection projection) {
    return std::ranges::equal(model_.lora_[local][projection].modules, model_.lora_[local - 1][projection].modules, {},
                              shape, shape);
  });
}

Footprint Rehearsal::measure(const ModelSetup& setup) {
  model_.setup_ = setup;
  model_.scratch_ = {};
  model_.slots_.assign(1, {});
  model_.skips_layer_ = [this](int64_t layer) { return repeats_the_last(layer); };

  // Arenas are stacks, so a pass with fewer tokens or labels, or no backward pass, needs no more than this one.
  const std::vector<int64_t> zeros(setup.pass_tokens);
  const Pass largest{0, {setup.pass_tokens}, zeros, zeros, zeros, zeros, zeros};
  Flight flight = model_.begin(largest, 0, setup.trains ? std::optional<uint64_t>(0) : std::nullopt);
  model_.forward(flight);
  if (setup.has_head()) model_.add_loss(flight, 1, {});
  if (setup.trains) model_.backward(flight);
  const auto& [kept, parked] = model_.slots_.front();
  return {model_.frozen_.peak(), model_.fixed_.peak(),   kept.peak(),
          parked.peak(),         model_.scratch_.peak(), model_.base_.bytes()};
}

}  // namespace finetune
