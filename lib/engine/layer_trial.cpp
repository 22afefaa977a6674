#include "engine/layer_trial.h"

#include <ATen/ops/zeros.h>

#include <cmath>

#include "kernels/random.h"
#include "ops/rows.h"

namespace finetune {
namespace {

constexpr int64_t kRowTokens = 127;  // too few for cuDNN, whose plans take long to build

// Only one chunk of tokens has labels, which bounds the head's work.
Pass made_up_pass(const ModelSetup& setup, int64_t tokens) {
  Pass pass;
  ops::for_chunks(tokens, kRowTokens, [&](ops::RowRange row) { pass.lengths.push_back(row.count); });
  for (int64_t token = 0; token < tokens; ++token) {
    pass.input_ids.push_back(static_cast<int64_t>(kernels::hash_combine(0, token) % setup.architecture.vocabulary));
    pass.positions.push_back(token % kRowTokens);
    pass.dropout_keys.push_back(token);
    if (token >= setup.chunk_tokens) continue;
    pass.label_tokens.push_back(token);
    pass.labels.push_back(pass.input_ids.back());
  }
  return pass;
}

}  // namespace

// The last of the layers with the most ranks: the first layer would skip its input's gradient.
LayerTrial::LayerTrial(Model& model) : model_(model), layer_(model.setup_.layers.first) {
  const LayerRange layers = model.setup_.layers;
  const auto ranks = [&](int64_t layer) {
    int64_t total = 0;
    for (const LoraGroup& group : model.lora_[layer - layers.first]) total += group.lora_ranks();
    return total;
  };
  for (int64_t layer = layers.first; layer < layers.end; ++layer) {
    if (ranks(layer) >= ranks(layer_)) layer_ = layer;
  }
  for (const LoraGroup& group : model.lora_[layer_ - layers.first]) {
    for (const ops::LoraModule& module : group.modules) {
      saved_.insert(saved_.end(), {{module.a, module.a.cpu()}, {module.b, module.b.cpu()}});
      module.a.normal_(0, 1 / std::sqrt(module.a.size(1)));
      module.b.normal_(0, 0.25 / std::sqrt(module.lora_rank()) / std::max(module.scale, 1.0));
    }
  }
}

void LayerTrial::run(int64_t tokens, bool trains) {
  const ModelSetup& setup = model_.setup_;
  ActivePass active = model_.begin(made_up_pass(setup, tokens), 0, {.training = trains});
  active.hidden.normal_();
  ops::clear(model_.gradients_);  // a faulty kernel may have left NaN, which would pass for the model's own
  model_.expander_.set_form(model_.form_for(active));
  const Layer layer = model_.layer(layer_, active);
  ops::Arena arena = trains && setup.offloads(layer_) ? active.offload->open(layer_) : active.kept;
  const Activations kept = layer.take_activations(arena, setup.recompute[layer_]);
  layer.forward(active.hidden, kept);
  if (setup.has_head() && model_.adapter_.style().scalar != ScalarUse::Reward) {
    const Tensor& labels = active.input.labels;
    model_.refresh_embeddings();
    const Tensor loss = at::zeros({1}, active.hidden.options().dtype(at::kDouble));
    model_.head().loss(active.hidden.narrow(0, 0, labels.size(0)), {labels}, trains ? 1 : 0, {loss});
  }
  if (!trains) return;
  const ops::Arena::Scope scope(model_.scratch_);
  const ops::Operand gradient = model_.context_.with_fp8(active.hidden);
  ops::cast_to_fp8(gradient);
  layer.backward(gradient, kept);
}

void LayerTrial::finish() {
  for (const auto& [tensor, copy] : saved_) tensor.copy_(copy);
  ops::clear(model_.gradients_);
}

}  // namespace finetune
