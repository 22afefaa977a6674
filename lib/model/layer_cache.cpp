#include "model/layer_cache.h"

#include <map>

#include "ops/recurrence.h"

namespace finetune {
namespace {

// Takes the layer's history and states, if the layer is recurrent.
LayerCache take_states(const ModelSetup& setup, int64_t layer, int64_t sequences, ops::Arena& arena) {
  const Architecture& model = setup.architecture;
  const BlockSpec& block = model.layer(layer).blocks[0];
  if (!block.traits().recurrent) return {};
  LayerCache cache{
      .history =
          arena.take({ops::count_history_rows(model.taps, sequences), block.vectors[0].out / model.taps}, setup.dtype)};
  if (const auto* rule = std::get_if<DeltaRuleSpec>(&block.kind))
    cache.states = arena.take({sequences, rule->value_heads, rule->key_size, rule->value_size}, at::kFloat);
  return cache;
}

// Calls body(layer, its width of k and v, the layer whose cache it reads) for each attention layer of the rank. Of the
// layers that share their keys, the rank's first holds them.
template <typename Body>
void for_cached_keys(const ModelSetup& setup, const Body& body) {
  std::map<int64_t, int64_t> holders;  // by first_shared
  for (int64_t layer = setup.layers.first; layer < setup.layers.end; ++layer) {
    const AttentionSpec* attention = setup.architecture.attention(layer);
    if (attention == nullptr) continue;
    const bool shares = attention->keys != AttentionSpec::Keys::Own;
    body(layer, attention->key_value_width(),
         shares ? holders.try_emplace(attention->first_shared, layer).first->second : layer);
  }
}

}  // namespace

int64_t bytes_per_cached_token(const ModelSetup& setup) {
  int64_t values = 0;
  for_cached_keys(setup, [&](int64_t layer, int64_t width, int64_t holder) { values += holder == layer ? width : 0; });
  return values * static_cast<int64_t>(c10::elementSize(setup.dtype));
}

int64_t recurrent_state_bytes(const ModelSetup& setup, int64_t sequences) {
  ops::Arena measure;
  for (int64_t layer = setup.layers.first; layer < setup.layers.end; ++layer)
    take_states(setup, layer, sequences, measure);
  return ops::round_up(measure.peak(), ops::Arena::kAlignment);
}

std::vector<LayerCache> lay_out_cache(const ModelSetup& setup, int64_t sequences, int64_t tokens, const Tensor& bytes) {
  ops::Arena arena(bytes);
  std::vector<LayerCache> layers;
  for (int64_t layer = setup.layers.first; layer < setup.layers.end; ++layer)
    layers.push_back(take_states(setup, layer, sequences, arena));
  Tensor rest = bytes.narrow(0, recurrent_state_bytes(setup, sequences), tokens * bytes_per_cached_token(setup))
                    .view(setup.dtype);
  for_cached_keys(setup, [&](int64_t layer, int64_t width, int64_t holder) {
    LayerCache& own = layers[layer - setup.layers.first];
    own.is_written = holder == layer;
    own.keys = own.is_written ? rest.narrow(0, 0, tokens * width).view({tokens, width})
                              : layers[holder - setup.layers.first].keys;
    if (own.is_written) rest = rest.slice(0, tokens * width);
  });
  return layers;
}

}  // namespace finetune
