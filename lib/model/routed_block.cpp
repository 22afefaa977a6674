#include "model/routed_block.h"

#include "ops/fused.h"

namespace finetune {

// A projection of every expert with its adapter, on one chunk's slots: y = x W[e]' + scale u B[e]', for u = x A[e]'.
struct RoutedBlock::GroupedLinear {
  const MatmulWeights& weights;
  const LoraGroup& gradients;
  const ops::ExpertSlots& sorted;
  Tensor bias;
  Tensor u;  // [N k, rank]; undefined without an adapter
  ops::Arena& scratch;

  ops::LoraModule lora() const { return u.defined() ? weights.lora->modules.front() : ops::LoraModule{}; }

  // A replay reuses the kept u.
  void forward(const Tensor& x, Block::Run run, const Tensor& y, const Tensor& bias_weights = {}) const {
    using enum ops::Direction;
    if (u.defined() && run == Block::Run::First)
      ops::grouped_matmul(sorted, {.direction = Forward, .u = x, .factor = lora().a}, u);
    ops::grouped_matmul(sorted, {Forward, x, weights.experts, u, lora().b, lora().scale, bias, bias_weights}, y);
  }

  // Returns du, in scratch, for adapter_gradient.
  Tensor input_gradient(const Tensor& dy, const Tensor& dx) const {
    using enum ops::Direction;
    Tensor du = u.defined() ? scratch.take(u.sizes(), u.scalar_type()) : Tensor();
    if (du.defined())
      ops::grouped_matmul(sorted, {.direction = Backward, .u = dy, .factor = lora().b, .scale = lora().scale}, du);
    ops::grouped_matmul(sorted, {Backward, dy, weights.experts, du, lora().a}, dx);
    return du;
  }

  void adapter_gradient(const Tensor& x, const Tensor& dy, const Tensor& du) const {
    for (const ops::LoraModule& module : gradients.modules) {
      ops::add_grouped_gradient(sorted, dy, u, module.scale, module.b);
      ops::add_grouped_gradient(sorted, du, x, 1, module.a);
    }
  }
};

// The routing is kept in every mode of checkpointing, since rounding could flip a near tie in a replay.
RoutedBlock::RoutedBlock(const ExpertsSpec& experts, const LayerContext& layer, size_t position, ops::Arena& kept)
    : Block(layer, position, kept), experts_(experts) {
  const at::ScalarType dtype = layer.setup.dtype;
  const int64_t tokens = layer.output_tokens();
  const int64_t slots = tokens * experts.chosen;
  kept_routing_ = {kept.take({tokens, experts.count}, dtype), kept.take({tokens, experts.chosen}, at::kInt),
                   kept.take({tokens, experts.chosen}, at::kFloat), kept.take({tokens}, at::kFloat),
                   experts.renormalise};
  kept_sorted_ = {kept.take({slots}, at::kInt),
                  kept.take({ops::ceil_div(tokens, layer.setup.chunk_tokens), experts.count + 1}, at::kInt)};
  for (const Part part : {kGateUp, kDown}) {
    const int64_t lora_rank = layer.gradients[projection(part).site].lora_ranks();
    if (lora_rank > 0) kept_u_.at(part) = kept.take({slots, lora_rank}, dtype);
  }
  if (keeps_matmul_outputs()) kept_gate_up_ = kept.take({slots, 2 * experts.width}, dtype);
}

void RoutedBlock::open_chunk(ops::RowRange rows) {
  Block::open_chunk(rows);
  slots_ = {rows.first * experts_.chosen, rows.count * experts_.chosen};
  routing_ = kept_routing_.of(rows);
  sorted_ = {slots_(kept_sorted_.slots), kept_sorted_.offsets[rows.first / layer_.setup.chunk_tokens]};
  input_ = kept_or_new(kept_input_, rows, hidden_);
  normed_ = kept_or_new_operand(kept_normed_, rows, hidden_);
  gate_up_ = kept_or_new(kept_gate_up_, slots_, 2 * experts_.width);
}

// How many rows each of the chunk's tokens stands for.
Tensor RoutedBlock::repeats() const {
  return rows_(layer_.runs_on_labels() ? layer_.input.label_counts : layer_.input.token_counts);
}

Tensor RoutedBlock::times_expert_scales(const Tensor& by_slot) const {
  if (!experts_.beside_mlp) return by_slot;
  Tensor scaled = layer_.scratch.take(by_slot.sizes(), at::kFloat);
  ops::gather_rows(vectors_.front(), routing_.choices.view(-1), scaled.view(-1));
  ops::scale_columns(scaled, by_slot, scaled);
  return scaled;
}

RoutedBlock::GroupedLinear RoutedBlock::grouped(Part part) const {
  const size_t site = projection(part).site;
  return {layer_.dequantiser[projection(part)],           layer_.gradients[site],   sorted_,
          layer_.base.vectors(layer_.index).biases[site], slots_(kept_u_.at(part)), layer_.scratch};
}

void RoutedBlock::project(size_t part, const ops::Operand& x, Run run, const Tensor& y, const Tensor& residual) const {
  ops::multiply(x.values, lora_down(projection(part), rows_, run));
  linear(projection(part), rows_).forward(x, kept_lora_down(projection(part), rows_), y, residual);
}

void RoutedBlock::project_backward(size_t part, const Tensor& x, const ops::Operand& dy, const Tensor& dx,
                                   const std::function<void()>& restore_x) const {
  const Linear own = linear(projection(part), rows_);
  ops::multiply(dy.values, own.lora_down_gradient(dy.values));
  ops::fused::finish(own.input_gradient(dy, dx));
  if (restore_x) restore_x();
  own.adapter_gradient(x, kept_lora_down(projection(part), rows_), dy.values);
}

void RoutedBlock::route(const Tensor& x) const {
  linear(projection(kRouter), rows_).forward(x, kept_lora_down(projection(kRouter), rows_), routing_.logits);
  ops::route(routing_);
  ops::sort_slots(routing_.choices, sorted_);
  if (const ExpertBalance* balance = layer_.balance)
    ops::count_choices(routing_, repeats(), balance->counts(layer_.index), balance->probabilities());
}

void RoutedBlock::expand(const Tensor& x, Run run) const { grouped(kGateUp).forward(x, run, gate_up_); }

void RoutedBlock::contract(Run run, double scale, const Tensor& residual, const Tensor& out) const {
  const ops::Arena::Scope scope(layer_.scratch);
  const Tensor weights = times_expert_scales(routing_.weights);
  const Tensor activated = kept_or_new({}, slots_, experts_.width);
  const Tensor by_slot = kept_or_new({}, slots_, hidden_);
  ops::weighted_glu(experts_.glu, gate_up_, weights, activated);
  grouped(kDown).forward(activated, run, by_slot, /*bias_weights=*/weights);
  ops::sum_slots(by_slot, scale, residual, out);
}

// The gradient comes back through the experts, and through the router by way of the weights.
void RoutedBlock::routed_backward(const Tensor& d_result, const Inputs& inputs, const Inputs& gradients) const {
  const ops::Arena::Scope scope(layer_.scratch);
  const GroupedLinear gate_up = grouped(kGateUp);
  const GroupedLinear down = grouped(kDown);
  const Tensor d_gate_up = kept_or_new({}, slots_, 2 * experts_.width);
  const Tensor d_weights = layer_.scratch.take(routing_.weights.sizes(), at::kFloat);
  {  // one buffer has the gradient of `activated`, and then its recomputed values
    const ops::Arena::Scope of_down(layer_.scratch);
    const Tensor activated = kept_or_new({}, slots_, experts_.width);
    const Tensor du = down.input_gradient(d_result, activated);
    ops::weighted_glu_backward(experts_.glu, gate_up_, times_expert_scales(routing_.weights), activated, d_gate_up,
                               d_weights);
    down.adapter_gradient(activated, d_result, du);
  }
  if (down.bias.defined()) {  // the weight scales the bias too, and so gets <d_result, bias>
    const Tensor dots = kept_or_new({}, slots_, 1);
    ops::grouped_matmul(sorted_,
                        {.direction = ops::Direction::Forward, .u = d_result, .factor = down.bias.unsqueeze(1)}, dots);
    ops::add(dots.view(d_weights.sizes()), d_weights);
  }

  const Tensor d_logits = kept_or_new_operand({}, rows_, experts_.count);
  ops::route_backward(routing_, times_expert_scales(d_weights), layer_.balance->slopes(), repeats(), d_logits);
  project_backward(kRouter, inputs.of_router, d_logits, gradients.of_router);
  const Tensor by_slot = kept_or_new({}, slots_, hidden_);
  gate_up.adapter_gradient(inputs.of_experts, d_gate_up, gate_up.input_gradient(d_gate_up, by_slot));
  ops::sum_slots(by_slot, 1, gradients.of_experts.is_same(gradients.of_router) ? gradients.of_router : Tensor(),
                 gradients.of_experts);
}

}  // namespace finetune
