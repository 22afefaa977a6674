#pragma once

#include "model/block.h"

namespace finetune {

// A layer's first block, in which tokens see each other. Only the middle step differs between its kinds.
//
//   normed     = rms_norm(input)     [T, C], if the block has an input norm
//   projected  = linear(normed)      [T, any], in one matmul
//   mixed      = mix(projected)      [T, any]
//   branch     = linear(mixed)       [N, C]: the per-token part
//
// `mixed` is kept in every mode of checkpointing, so the per-token part never mixes again.
class MixingBlock : public Block {
 public:
  void mix(const Tensor& hidden) final;
  void open_chunk(ops::RowRange rows) final;
  Residual forward(const Residual& before, Run run, const Tensor& output) final;
  void begin_backward() final;
  void backward(const ops::Operand& gradient, const ops::LoraProduct& next) final;
  void mix_backward(const ops::Operand& gradient) final;

 protected:
  // With `contiguous`, `mixed` has no spare columns.
  MixingBlock(const LayerContext& layer, size_t position, ops::Arena& kept, bool contiguous = false);

  // Computes `projected` into the given tensor, but for what the next op is to add. Until then, scratch holds the rest.
  using Project = std::function<ops::Unfinished(const Tensor& projected)>;

  // [T, columns]. Undefined unless the mode keeps the matmuls' outputs.
  Tensor keep_matmul_output(ops::Arena& kept, int64_t columns) const;
  // Null outside generation.
  const LayerCache* cache() const;

  const Projection& in_proj_;
  const Projection& out_proj_;
  ops::RowRange all_;
  Tensor mixed_;
  Tensor d_mixed_;  // contiguous, in scratch

 private:
  // Fills mixed_. In generation, also updates the layer's cache.
  virtual void mix_tokens(const Project& project) = 0;
  // Takes d_mixed_, which it may overwrite, back to `d_projected` with its FP8 copy, and computes `du` from that.
  // `replay` is empty in a mode that keeps the matmuls' outputs.
  virtual void mix_tokens_backward(const Project& replay, const ops::Operand& d_projected,
                                   const ops::LoraProduct& du) = 0;

  ops::Unfinished project(const Tensor& hidden, const Tensor& normed, Run run, const Tensor& projected) const;

  Tensor chunk_mixed_;
};

}  // namespace finetune
