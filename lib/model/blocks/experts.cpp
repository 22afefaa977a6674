// A mixture of experts in the place of the MLP: see routed_block.h. The router and the experts read the same normed
// input. A shared expert takes every token, with the sigmoid of its own gate as the weight.

#include "model/routed_block.h"
#include "ops/fused.h"

namespace finetune {
namespace {

class ExpertsBlock final : public RoutedBlock {
 public:
  ExpertsBlock(const ExpertsSpec& experts, const LayerContext& layer, size_t position, ops::Arena& kept)
      : RoutedBlock(experts, layer, position, kept) {
    if (!has_shared_expert()) return;
    ensure(spec_.output_scale == 1, "a shared expert's output is not scaled");
    const int64_t tokens = layer.output_tokens();
    kept_shared_weights_ = kept.take({tokens, 1}, at::kFloat);
    if (keeps_matmul_outputs()) kept_shared_gate_up_ = kept.take({tokens, 2 * experts.shared_width}, layer.setup.dtype);
  }

  void open_chunk(ops::RowRange rows) override {
    RoutedBlock::open_chunk(rows);
    if (has_shared_expert()) shared_gate_up_ = kept_or_new(kept_shared_gate_up_, rows, 2 * experts_.shared_width);
  }

  // The block ends its layer, so a replay stops at the activation's input.
  Residual forward(const Residual& before, Run run, const Tensor& output) override {
    const ops::Operand normed = has_shared_expert() ? layer_.with_fp8(normed_) : normed_;
    ops::fused::add_rms_norm(before.values, before.branch, norms_[kInputNorm], input_, normed,
                             lora_down(projection(kRouter), rows_, run));
    if (run == Run::First) route(normed_);
    expand(normed_, run);
    if (has_shared_expert()) project(kSharedGateUp, normed, run, shared_gate_up_);
    if (run == Run::Replay) return {};

    if (has_shared_expert()) add_shared_expert(output);
    contract(run, spec_.output_scale, has_shared_expert() ? output : input_, output);
    return {output};
  }

  void backward(const ops::Operand& gradient, const ops::LoraProduct& next) override {
    if (keeps_matmul_outputs() && !kept_normed_.defined()) ops::rms_norm(input_, norms_[kInputNorm], normed_);
    const Tensor d_normed = kept_or_new({}, rows_, hidden_);
    const Tensor d_result = spec_.output_scale == 1 ? gradient.values : d_normed;
    if (spec_.output_scale != 1) ops::sum_slots(gradient.values, spec_.output_scale, {}, d_result);
    routed_backward(d_result, {normed_, normed_}, {d_normed, d_normed});
    if (has_shared_expert()) shared_backward(gradient, d_normed);
    ops::fused::rms_norm_backward(d_normed, input_, norms_[kInputNorm], gradient, next);
  }

 private:
  enum SharedPart : size_t { kSharedGate = kOthers, kSharedGateUp, kSharedDown };

  bool has_shared_expert() const { return experts_.shared_width > 0; }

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

  Tensor kept_shared_weights_;  // float32 [N, 1]
  Tensor kept_shared_gate_up_;
  Tensor shared_gate_up_;  // of the open chunk
};

}  // namespace

std::unique_ptr<Block> make_block(const ExpertsSpec& spec, const LayerContext& layer, size_t position,
                                  ops::Arena& kept) {
  if (spec.beside_mlp) return make_experts_beside_mlp(spec, layer, position, kept);
  return std::make_unique<ExpertsBlock>(spec, layer, position, kept);
}

}  // namespace finetune
