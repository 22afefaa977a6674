// A gated short convolution. mixing_block.h has the steps around it.
//
//   before, after, x  = projected                           [T, 3 C]
//   mixed             = after * convolve(before * x)        [T, C]
//
// The backward pass recomputes the convolution, which costs less than keeping two more tensors.

#include "model/mixing_block.h"
#include "ops/fused.h"

namespace finetune {
namespace {

class ConvolutionBlock final : public MixingBlock {
 public:
  ConvolutionBlock(const LayerContext& layer, size_t position, ops::Arena& kept)
      : MixingBlock(layer, position, kept), kept_projected_(keep_matmul_output(kept, in_proj_.out)) {}

 private:
  enum Part { kBefore, kAfter, kX };
  static constexpr ops::Gate kPlain = ops::Gate::Identity;

  void mix_tokens(const Project& project) override {
    const auto parts = projected(project).chunk(3, 1);
    const Tensor gated = kept_or_new({}, all_, hidden_);
    ops::gate(kPlain, parts[kX], parts[kBefore], gated);
    ops::convolve(convolution(), gated, mixed_);
    ops::gate(kPlain, mixed_, parts[kAfter], mixed_);
  }

  void mix_tokens_backward(const Project& replay, const ops::Operand& d_projected,
                           const ops::LoraProduct& du) override {
    const auto parts = projected(replay).chunk(3, 1);
    const auto d_parts = d_projected.values.chunk(3, 1);
    const Tensor& gated = d_parts[kBefore];  // the parts of the gradient serve as scratch until they are written
    const Tensor& convolved = d_parts[kX];
    ops::gate(kPlain, parts[kX], parts[kBefore], gated);
    ops::convolve(convolution(), gated, convolved);
    ops::gate_backward(kPlain, d_mixed_, convolved, parts[kAfter], d_mixed_, d_parts[kAfter]);
    ops::convolve_backward(convolution(), d_mixed_, gated, d_parts[kX]);
    ops::gate_backward(kPlain, d_parts[kX], parts[kX], parts[kBefore], d_parts[kX], d_parts[kBefore]);
    ops::cast_to_fp8(d_projected);
    ops::multiply(d_projected.values, du);
  }

  // Computed anew, unless `project` is empty.
  Tensor projected(const Project& project) const {
    Tensor values = kept_or_new(kept_projected_, all_, in_proj_.out);
    const ops::Arena::Scope scope(layer_.scratch);
    if (project) ops::fused::finish(project(values));
    return values;
  }

  ops::Convolution convolution() const {
    return {*layer_.input.order, vectors_[0], vectors_.size() > 1 ? vectors_[1] : Tensor(), /*activates=*/false,
            cache() != nullptr ? cache()->history : Tensor()};
  }

  Tensor kept_projected_;
};

}  // namespace

std::unique_ptr<Block> make_block(const ConvolutionSpec& /*spec*/, const LayerContext& layer, size_t position,
                                  ops::Arena& kept) {
  return std::make_unique<ConvolutionBlock>(layer, position, kept);
}

}  // namespace finetune
