// The gated MLP, with an inner size of I. block.h has the other letters.
//
//   normed     = rms_norm(input)     [N, C], if the block has an input norm
//   gate, up   = linear(normed)      [N, 2 I], in one matmul
//   activated  = silu(gate) * up     [N, I]; or GELU
//   branch     = linear(activated)   [N, C]

#include "model/block.h"
#include "ops/fused.h"

namespace finetune {
namespace {

class MlpBlock final : public Block {
 public:
  MlpBlock(const MlpSpec& mlp, const LayerContext& layer, size_t position, ops::Arena& kept)
      : Block(layer, position, kept),
        activation_(mlp.activation),
        gate_up_proj_(spec_.projections[0]),
        down_proj_(spec_.projections[1]),
        kept_activated_(keep_input_of(down_proj_, kept)) {
    if (keeps_matmul_outputs())
      kept_gate_up_ = kept.take({layer.output_tokens(), gate_up_proj_.out}, layer.setup.dtype);
  }

  void open_chunk(ops::RowRange rows) override {
    Block::open_chunk(rows);
    input_ = kept_or_new(kept_input_, rows, hidden_);
    normed_ = kept_or_new_operand(kept_normed_, rows, hidden_);
    gate_up_ = kept_or_new(kept_gate_up_, rows, gate_up_proj_.out);
    activated_ = kept_or_new_operand(kept_activated_, rows, down_proj_.in);
  }

  Residual forward(const Residual& before, Run run, const Tensor& output) override {
    // One kernel adds the previous block's branch to the residual stream, and norms the sum.
    const ops::Operand normed = layer_.with_fp8(normed_);
    ops::fused::add_rms_norm(before.values, before.branch, norms_[kInputNorm], input_, normed,
                             lora_down(gate_up_proj_, rows_, run));
    const ops::Unfinished gate_up =
        linear(gate_up_proj_, rows_).start_forward(normed, kept_lora_down(gate_up_proj_, rows_), gate_up_);
    if (stops_early(run)) {
      ops::fused::finish(gate_up);
      return {};
    }
    const ops::Operand activated = layer_.with_fp8(activated_);
    ops::fused::glu(activation_, gate_up, activated, lora_down(down_proj_, rows_, run), fusing_space());
    return add_branch(activated, input_, run, output);
  }

  void backward(const ops::Operand& gradient, const ops::LoraProduct& next) override {
    const Linear gate_up = linear(gate_up_proj_, rows_);
    const Linear down = linear(down_proj_, rows_);
    restore_normed(input_, normed_);

    // d_activated = d_branch W_down; d_gate = d_activated * up * silu'(gate); d_up = d_activated * silu(gate).
    // The gradient of down's A needs `activated`. If that was not kept, d_activated borrows its buffer, and
    // glu_backward recomputes each value as it consumes the gradient in the same place: one [N, I] buffer serves both.
    const bool was_kept = kept_activated_.defined();
    const ops::Operand d_branch = branch_gradient(gradient);
    const Tensor d_activated = was_kept ? kept_or_new({}, rows_, down_proj_.in) : activated_;
    const ops::Operand d_gate_up = layer_.with_fp8(kept_or_new_operand({}, rows_, gate_up_proj_.out));
    const Tensor gate_up_u = kept_lora_down(gate_up_proj_, rows_);
    ops::fused::glu_backward(activation_, down.input_gradient(d_branch, d_activated), gate_up_, d_gate_up,
                             gate_up.lora_down_gradient(d_gate_up.values),
                             {down.a_gradient(d_branch.values), gate_up.b_gradient(gate_up_u), activated_, was_kept},
                             down.has_dora() ? nullptr : fusing_space());  // DoRA's gradients read `activated`
    down.adapter_gradient(activated_, kept_lora_down(down_proj_, rows_), d_branch.values, Linear::Done::A);

    // gradient += rms_norm_backward(d_gate_up W_gate_up)
    const ops::Unfinished d_normed = gate_up.input_gradient(d_gate_up, kept_or_new({}, rows_, hidden_));
    gate_up.adapter_gradient(normed_, gate_up_u, d_gate_up.values, Linear::Done::B);
    ops::fused::rms_norm_backward(d_normed, input_, norms_[kInputNorm], gradient, next);
  }

 private:
  ops::Arena* fusing_space() const { return layer_.setup.target == at::kCUDA ? &layer_.scratch : nullptr; }

  kernels::Activation activation_;
  const Projection& gate_up_proj_;
  const Projection& down_proj_;
  Tensor kept_activated_;
  Tensor kept_gate_up_;
  // The open chunk's values, which are kept or lie in scratch.
  Tensor input_;
  Tensor normed_;
  Tensor gate_up_;
  Tensor activated_;
};

}  // namespace

std::unique_ptr<Block> make_block(const MlpSpec& spec, const LayerContext& layer, size_t position, ops::Arena& kept) {
  return std::make_unique<MlpBlock>(spec, layer, position, kept);
}

}  // namespace finetune
