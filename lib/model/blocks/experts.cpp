// A mixture of E experts, of which each token takes k. Each expert is a gated MLP with an inner size of I. block.h has
// the other letters, and kernels/routing.h defines the N k slots.
//
//   normed            = rms_norm(input)                      [N, C]
//   logits            = linear(normed)                       [N, E]: the router
//   choices, weights  = the top k of softmax(logits)         [N, k]
//   gate, up          = expert(normed)                       [N k, 2 I], in one grouped matmul
//   activated         = weights * silu(gate) * up            [N k, I]
//   branch            = the sum over k of expert(activated)  [N, C]
//
// The routing weight scales the input of the last matmul, rather than its result. The weight's gradient then needs only
// `activated`, so the wide [N k, C] result is neither kept nor recomputed. A shared expert takes every token, with the
// sigmoid of its own gate as the weight.

#include "model/block.h"
#include "ops/fused.h"

namespace finetune {
namespace {

// A projection of every expert with its adapter, on one chunk's slots: y = x W[e]' + scale u B[e]', for u = x A[e]'.
struct GroupedLinear {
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

class ExpertsBlock final : public Block {
 public:
  // The routing is kept in every mode of checkpointing, since rounding could flip a near tie in a replay.
  ExpertsBlock(const ExpertsSpec& experts, const LayerContext& layer, size_t position, ops::Arena& kept)
      : Block(layer, position, kept), experts_(experts), dtype_(layer.setup.dtype) {
    const int64_t tokens = layer.output_tokens();
    const int64_t slots = tokens * experts.chosen;
    kept_routing_ = {kept.take({tokens, experts.count}, dtype_), kept.take({tokens, experts.chosen}, at::kInt),
                     kept.take({tokens, experts.chosen}, at::kFloat), kept.take({tokens}, at::kFloat),
                     experts.renormalise};
    kept_sorted_ = {kept.take({slots}, at::kInt),
                    kept.take({ops::ceil_div(tokens, layer.setup.chunk_tokens), experts.count + 1}, at::kInt)};
    for (const Part part : {kGateUp, kDown}) {
      const int64_t lora_rank = layer.gradients[projection(part).site].lora_ranks();
      if (lora_rank > 0) kept_u_.at(part) = kept.take({slots, lora_rank}, dtype_);
    }
    if (keeps_matmul_outputs()) kept_gate_up_ = kept.take({slots, 2 * experts.width}, dtype_);
    if (!has_shared_expert()) return;
    ensure(spec_.output_scale == 1, "a shared expert's output is not scaled");
    kept_shared_weights_ = kept.take({tokens, 1}, at::kFloat);
    if (keeps_matmul_outputs()) kept_shared_gate_up_ = kept.take({tokens, 2 * experts.shared_width}, dtype_);
  }

  void open_chunk(ops::RowRange rows) override {
    Block::open_chunk(rows);
    slots_ = {rows.first * experts_.chosen, rows.count * experts_.chosen};
    routing_ = kept_routing_.of(rows);
    sorted_ = {slots_(kept_sorted_.slots), kept_sorted_.offsets[rows.first / layer_.setup.chunk_tokens]};
    input_ = kept_or_new(kept_input_, rows, hidden_);
    normed_ = kept_or_new_operand(kept_normed_, rows, hidden_);
    gate_up_ = kept_or_new(kept_gate_up_, slots_, 2 * experts_.width);
    if (has_shared_expert()) shared_gate_up_ = kept_or_new(kept_shared_gate_up_, rows, 2 * experts_.shared_width);
  }

  // The block ends its layer, so a replay stops at the activation's input.
  Residual forward(const Residual& before, Run run, const Tensor& output) override {
    const ops::Operand normed = has_shared_expert() ? layer_.with_fp8(normed_) : normed_;
    ops::fused::add_rms_norm(before.values, before.branch, norms_[kInputNorm], input_, normed,
                             lora_down(projection(kRouter), rows_, run));
    if (run == Run::First) route();
    grouped(kGateUp).forward(normed_, run, gate_up_);
    if (has_shared_expert()) project(kSharedGateUp, normed, run, shared_gate_up_);
    if (run == Run::Replay) return {};

    if (has_shared_expert()) add_shared_expert(output);
    const Tensor activated = kept_or_new({}, slots_, experts_.width);
    const Tensor by_slot = kept_or_new({}, slots_, hidden_);
    ops::weighted_glu(experts_.glu, gate_up_, routing_.weights, activated);
    grouped(kDown).forward(activated, run, by_slot, /*bias_weights=*/routing_.weights);
    ops::sum_slots(by_slot, spec_.output_scale, has_shared_expert() ? output : input_, output);
    return {output};
  }

  void backward(const ops::Operand& gradient, const ops::LoraProduct& next) override {
    if (keeps_matmul_outputs() && !kept_normed_.defined()) ops::rms_norm(input_, norms_[kInputNorm], normed_);
    const Tensor d_normed = kept_or_new({}, rows_, hidden_);
    routed_backward(gradient.values, d_normed);
    if (has_shared_expert()) shared_backward(gradient, d_normed);
    ops::fused::rms_norm_backward(d_normed, input_, norms_[kInputNorm], gradient, next);
  }

 private:
  enum Part : size_t { kRouter, kGateUp, kDown, kSharedGate, kSharedGateUp, kSharedDown };

  const Projection& projection(Part part) const { return spec_.projections[part]; }
  bool has_shared_expert() const { return experts_.shared_width > 0; }
  // How many rows each of the chunk's tokens stands for.
  Tensor repeats() const {
    return rows_(layer_.runs_on_labels() ? layer_.input.label_counts : layer_.input.token_counts);
  }

  GroupedLinear grouped(Part part) const {
    const size_t site = projection(part).site;
    return {layer_.dequantiser[projection(part)],           layer_.gradients[site],   sorted_,
            layer_.base.vectors(layer_.index).biases[site], slots_(kept_u_.at(part)), layer_.scratch};
  }

  // An ordinary projection, with the LoRA product that no other op has computed.
  void project(Part part, const ops::Operand& x, Run run, const Tensor& y, const Tensor& residual = {}) const {
    ops::multiply(x.values, lora_down(projection(part), rows_, run));
    linear(projection(part), rows_).forward(x, kept_lora_down(projection(part), rows_), y, residual);
  }

  // Its backward pass. `restore_x` runs once dx is known, and before x is needed.
  void project_backward(Part part, const Tensor& x, const ops::Operand& dy, const Tensor& dx,
                        const std::function<void()>& restore_x = {}) const {
    const Linear own = linear(projection(part), rows_);
    ops::multiply(dy.values, own.lora_down_gradient(dy.values));
    ops::fused::finish(own.input_gradient(dy, dx));
    if (restore_x) restore_x();
    own.adapter_gradient(x, kept_lora_down(projection(part), rows_), dy.values);
  }

  void route() const {
    linear(projection(kRouter), rows_).forward(normed_, kept_lora_down(projection(kRouter), rows_), routing_.logits);
    ops::route(routing_);
    ops::sort_slots(routing_.choices, sorted_);
    if (const ExpertBalance* balance = layer_.balance)
      ops::count_choices(routing_, repeats(), balance->counts(layer_.index), balance->probabilities());
  }

  // output = input + the shared expert's branch
  void add_shared_expert(const Tensor& output) const {
    const ops::Arena::Scope scope(layer_.scratch);
    const Tensor logits = kept_or_new({}, rows_, 1);
    project(kSharedGate, normed_, Run::First, logits);
    ops::sigmoid(logits, rows_(kept_shared_weights_));
    const ops::Operand activated = layer_.with_fp8(kept_or_new_operand({}, rows_, experts_.shared_width));
    ops::weighted_glu(experts_.glu, shared_gate_up_, rows_(kept_shared_weights_), activated.values);
    ops::cast_to_fp8(activated);
    project(kSharedDown, activated, Run::First, output, input_);
  }

  // Writes d_normed: what comes back through the experts, and through the router by way of the weights.
  void routed_backward(const Tensor& gradient, const Tensor& d_normed) const {
    const ops::Arena::Scope scope(layer_.scratch);
    const GroupedLinear gate_up = grouped(kGateUp);
    const GroupedLinear down = grouped(kDown);
    const Tensor d_branch = spec_.output_scale == 1 ? gradient : d_normed;  // which is free until the router's turn
    if (spec_.output_scale != 1) ops::sum_slots(gradient, spec_.output_scale, {}, d_branch);

    const Tensor d_gate_up = kept_or_new({}, slots_, 2 * experts_.width);
    const Tensor d_weights = layer_.scratch.take(routing_.weights.sizes(), at::kFloat);
    {  // one buffer has the gradient of `activated`, and then its recomputed values
      const ops::Arena::Scope of_down(layer_.scratch);
      const Tensor activated = kept_or_new({}, slots_, experts_.width);
      const Tensor du = down.input_gradient(d_branch, activated);
      ops::weighted_glu_backward(experts_.glu, gate_up_, routing_.weights, activated, d_gate_up, d_weights);
      down.adapter_gradient(activated, d_branch, du);
    }
    if (down.bias.defined()) {  // the weight scales the bias too, and so gets <d_branch, bias>
      const Tensor dots = kept_or_new({}, slots_, 1);
      ops::grouped_matmul(
          sorted_, {.direction = ops::Direction::Forward, .u = d_branch, .factor = down.bias.unsqueeze(1)}, dots);
      ops::add(dots.view(d_weights.sizes()), d_weights);
    }

    const Tensor d_logits = kept_or_new_operand({}, rows_, experts_.count);
    ops::route_backward(routing_, d_weights, layer_.balance->slopes(), repeats(), d_logits);
    project_backward(kRouter, normed_, d_logits, d_normed);
    const Tensor by_slot = kept_or_new({}, slots_, hidden_);
    gate_up.adapter_gradient(normed_, d_gate_up, gate_up.input_gradient(d_gate_up, by_slot));
    ops::sum_slots(by_slot, 1, d_normed, d_normed);
  }

  // Adds to d_normed.
  void shared_backward(const ops::Operand& gradient, const Tensor& d_normed) const {
    const ops::Arena::Scope scope(layer_.scratch);
    const Tensor weights = rows_(kept_shared_weights_);
    const Tensor activated = kept_or_new({}, rows_, experts_.shared_width);
    const ops::Operand d_gate_up = layer_.with_fp8(kept_or_new_operand({}, rows_, 2 * experts_.shared_width));
    const Tensor d_weights = layer_.scratch.take(weights.sizes(), at::kFloat);
    project_backward(kSharedDown, activated, gradient, activated, [&] {
      ops::weighted_glu_backward(experts_.glu, shared_gate_up_, weights, activated, d_gate_up.values, d_weights);
    });
    ops::cast_to_fp8(d_gate_up);
    const Tensor d_logits = kept_or_new_operand({}, rows_, 1);
    ops::sigmoid_backward(weights, d_weights, d_logits);
    const Tensor share = kept_or_new({}, rows_, hidden_);
    for (const auto& [part, dy] : {std::pair{kSharedGateUp, d_gate_up}, {kSharedGate, d_logits}}) {
      project_backward(part, normed_, dy, share);
      ops::add(share, d_normed);
    }
  }

  const ExpertsSpec& experts_;
  at::ScalarType dtype_;
  ops::Routing kept_routing_;
  ops::ExpertSlots kept_sorted_;  // each chunk is sorted by itself, and has a row of offsets
  std::array<Tensor, 3> kept_u_;  // by Part
  Tensor kept_gate_up_;
  Tensor kept_shared_weights_;  // float32 [N, 1]
  Tensor kept_shared_gate_up_;
  // The open chunk's values, which are kept or lie in scratch.
  ops::RowRange slots_{};
  ops::Routing routing_;
  ops::ExpertSlots sorted_;
  Tensor input_;
  Tensor normed_;
  Tensor gate_up_;
  Tensor shared_gate_up_;
};

}  // namespace

std::unique_ptr<Block> make_block(const ExpertsSpec& spec, const LayerContext& layer, size_t position,
                                  ops::Arena& kept) {
  return std::make_unique<ExpertsBlock>(spec, layer, position, kept);
}

}  // namespace finetune
