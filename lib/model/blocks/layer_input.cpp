// A block that brings in the layer's own input, of size P, which depends only on the token: see model/layer_inputs.h.
// block.h has the other letters.
//
//   gates      = linear(input)                     [N, P]; the block has no input norm
//   activated  = gelu(gates) * the layer's input   [N, P]
//   branch     = linear(activated)                 [N, C]

#include "model/block.h"
#include "ops/fused.h"

namespace finetune {
namespace {

class LayerInputBlock final : public Block {
 public:
  LayerInputBlock(const LayerInputSpec& spec, const LayerContext& layer, size_t position, ops::Arena& kept)
      : Block(layer, position, kept),
        function_(spec.activation == kernels::Activation::Silu ? ops::Gate::Silu : ops::Gate::GeluTanh),
        gate_proj_(spec_.projections[0]),
        out_proj_(spec_.projections[1]),
        own_{layer.index * gate_proj_.out, gate_proj_.out} {
    if (keeps_matmul_outputs()) kept_gates_ = kept.take({layer.output_tokens(), own_.count}, layer.setup.dtype);
  }

  void open_chunk(ops::RowRange rows) override {
    Block::open_chunk(rows);
    input_ = kept_or_new(kept_input_, rows, hidden_);
    normed_ = kept_or_new_operand(kept_normed_, rows, hidden_);
    gates_ = kept_or_new(kept_gates_, rows, own_.count);
    layer_input_ = chunk_of(own_.columns(layer_.input.shared.layer_inputs));
  }

  Residual forward(const Residual& before, Run run, const Tensor& output) override {
    const ops::Operand normed = layer_.with_fp8(normed_);
    ops::fused::add_rms_norm(before.values, before.branch, norms_[kInputNorm], input_, normed,
                             lora_down(gate_proj_, rows_, run));
    linear(gate_proj_, rows_).forward(normed, kept_lora_down(gate_proj_, rows_), gates_);
    const ops::Operand activated = layer_.with_fp8(activate());
    ops::cast_to_fp8(activated);
    ops::multiply(activated.values, lora_down(out_proj_, rows_, run));
    return add_branch(activated, input_, run, output);
  }

  void backward(const ops::Operand& gradient, const ops::LoraProduct& next) override {
    const ops::Arena::Scope scope(layer_.scratch);
    const Linear gate = linear(gate_proj_, rows_);
    const Linear out = linear(out_proj_, rows_);
    restore_normed(input_, normed_);
    const ops::Operand d_branch = branch_gradient(gradient);
    const Tensor d_activated = kept_or_new({}, rows_, own_.count);
    ops::fused::finish(out.input_gradient(d_branch, d_activated));
    out.adapter_gradient(activate(), kept_lora_down(out_proj_, rows_), d_branch.values);

    const ops::Operand d_gates = layer_.with_fp8(kept_or_new_operand({}, rows_, own_.count));
    const Tensor d_own = own_.columns(layer_.input.shared.d_layer_inputs);
    ops::gate_backward(function_, d_activated, layer_input_, gates_, d_own.defined() ? d_activated : Tensor(),
                       d_gates.values);
    if (d_own.defined())
      layer_.runs_on_labels() ? layer_.scatter_from_labels(d_activated, rows_, d_own)
                              : ops::copy(d_activated, rows_(d_own));
    ops::cast_to_fp8(d_gates);
    ops::multiply(d_gates.values, gate.lora_down_gradient(d_gates.values));
    const ops::Unfinished d_normed = gate.input_gradient(d_gates, kept_or_new({}, rows_, hidden_));
    gate.adapter_gradient(normed_, kept_lora_down(gate_proj_, rows_), d_gates.values);
    ops::fused::rms_norm_backward(d_normed, input_, norms_[kInputNorm], gradient, next);
  }

 private:
  Tensor activate() const {
    Tensor activated = kept_or_new_operand({}, rows_, own_.count);
    ops::gate(function_, layer_input_, gates_, activated);
    return activated;
  }

  ops::Gate function_;
  const Projection& gate_proj_;
  const Projection& out_proj_;
  ops::RowRange own_;  // among the columns of all the layers' inputs
  Tensor kept_gates_;
  // The open chunk's values, which are kept or lie in scratch.
  Tensor input_;
  Tensor normed_;
  Tensor gates_;
  Tensor layer_input_;
};

}  // namespace

std::unique_ptr<Block> make_block(const LayerInputSpec& spec, const LayerContext& layer, size_t position,
                                  ops::Arena& kept) {
  return std::make_unique<LayerInputBlock>(spec, layer, position, kept);
}

}  // namespace finetune
