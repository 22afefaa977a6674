// Experts beside a gated MLP, each with its own norms: see routed_block.h.
//
//   dense   = mlp(rms_norm(input))                                        [N, C]
//   sparse  = experts(rms_norm(input)), routed by a third rms_norm(input) [N, C]
//   branch  = rms_norm(dense) + rms_norm(sparse)
//
// The backward pass computes the inputs' norms again, and needs both results, so a replay runs the whole block.

#include "model/routed_block.h"
#include "ops/fused.h"

namespace finetune {
namespace {

class ExpertsBesideMlpBlock final : public RoutedBlock {
 public:
  ExpertsBesideMlpBlock(const ExpertsSpec& experts, const LayerContext& layer, size_t position, ops::Arena& kept)
      : RoutedBlock(experts, layer, position, kept) {
    if (!keeps_matmul_outputs()) return;
    const auto keep = [&](int64_t columns) { return kept.take({layer.output_tokens(), columns}, layer.setup.dtype); };
    kept_ = {keep(projection(kMlpGateUp).out), keep(hidden_), keep(hidden_)};
  }

  void open_chunk(ops::RowRange rows) override {
    RoutedBlock::open_chunk(rows);
    chunk_ = {kept_or_new(kept_.gate_up, rows, projection(kMlpGateUp).out), kept_or_new(kept_.dense, rows, hidden_),
              kept_or_new(kept_.sparse, rows, hidden_)};
  }

  Residual forward(const Residual& before, Run run, const Tensor& output) override {
    const Tensor raw = raw_branch(output);
    {
      const ops::Arena::Scope scope(layer_.scratch);
      const ops::Operand normed = layer_.with_fp8(normed_);
      ops::fused::add_rms_norm(before.values, before.branch, norms_[kInputNorm], input_, normed, {});
      project(kMlpGateUp, normed, run, chunk_.gate_up);
      const ops::Operand activated = layer_.with_fp8(kept_or_new_operand({}, rows_, projection(kMlpDown).in));
      ops::glu(experts_.glu.activation, chunk_.gate_up, activated);
      project(kMlpDown, activated, run, chunk_.dense);

      const Tensor spare = kept_or_new_operand({}, rows_, hidden_);
      if (run == Run::First) {
        ops::fused::add_rms_norm(input_, {}, norms_[kRouterNorm], {}, spare,
                                 lora_down(projection(kRouter), rows_, run));
        route(spare);
      }
      ops::rms_norm(input_, norms_[kExpertsNorm], spare);
      expand(spare, run);
      contract(run, 1, {}, chunk_.sparse);
      ops::rms_norm(chunk_.dense, norms_[kDenseNorm], raw);
      ops::rms_norm(chunk_.sparse, norms_[kSparseNorm], spare);
      ops::add(spare, raw);
    }
    return finish_branch(raw, input_, run, output);
  }

  void backward(const ops::Operand& gradient, const ops::LoraProduct& next) override {
    const ops::Arena::Scope scope(layer_.scratch);
    const auto take = [&] { return kept_or_new_operand({}, rows_, hidden_); };
    const Tensor d_raw = take();
    raw_branch_gradient(gradient.values, d_raw);
    {
      const ops::Arena::Scope of_experts(layer_.scratch);
      const Inputs inputs{take(), take()};
      const Inputs gradients{take(), take()};
      ops::rms_norm(input_, norms_[kRouterNorm], inputs.of_router);
      ops::rms_norm(input_, norms_[kExpertsNorm], inputs.of_experts);
      ops::rms_norm_backward(d_raw, chunk_.sparse, norms_[kSparseNorm], ops::Write::Replace, gradients.of_router);
      routed_backward(gradients.of_router, inputs, gradients);
      ops::rms_norm_backward(gradients.of_router, input_, norms_[kRouterNorm], ops::Write::Accumulate, gradient.values);
      ops::rms_norm_backward(gradients.of_experts, input_, norms_[kExpertsNorm], ops::Write::Accumulate,
                             gradient.values);
    }

    // One buffer has the gradient of `activated`, and then its recomputed values.
    const ops::Operand d_dense = layer_.with_fp8(d_raw);
    ops::rms_norm_backward(d_raw, chunk_.dense, norms_[kDenseNorm], ops::Write::Replace, d_dense);
    const Tensor activated = kept_or_new({}, rows_, projection(kMlpDown).in);
    const ops::Operand d_gate_up = layer_.with_fp8(kept_or_new_operand({}, rows_, projection(kMlpGateUp).out));
    project_backward(kMlpDown, activated, d_dense, activated, [&] {
      ops::glu_backward(experts_.glu.activation, activated, chunk_.gate_up, d_gate_up, activated);
    });
    if (keeps_matmul_outputs() && !kept_normed_.defined()) ops::rms_norm(input_, norms_[kInputNorm], normed_);
    project_backward(kMlpGateUp, normed_, d_gate_up, d_raw);
    ops::fused::rms_norm_backward(d_raw, input_, norms_[kInputNorm], gradient, next);
  }

 private:
  enum MlpPart : size_t { kMlpGateUp = kOthers, kMlpDown };
  enum InnerNorm : size_t { kRouterNorm = kInnerNorms, kExpertsNorm, kSparseNorm, kDenseNorm };

  struct Results {
    Tensor gate_up;  // the MLP's
    Tensor dense;
    Tensor sparse;
  };

  Results kept_;
  Results chunk_;
};

}  // namespace

std::unique_ptr<Block> make_experts_beside_mlp(const ExpertsSpec& spec, const LayerContext& layer, size_t position,
                                               ops::Arena& kept) {
  return std::make_unique<ExpertsBesideMlpBlock>(spec, layer, position, kept);
}

}  // namespace finetune
