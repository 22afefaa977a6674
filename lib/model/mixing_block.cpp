#include "model/mixing_block.h"

#include "ops/fused.h"

namespace finetune {

// Without spare columns in `mixed`, the last projection leaves its adapter to the next block's norm.
MixingBlock::MixingBlock(const LayerContext& layer, size_t position, ops::Arena& kept, bool contiguous)
    : Block(layer, position, kept),
      in_proj_(spec_.projections[0]),
      out_proj_(spec_.projections[1]),
      all_{0, layer.input.tokens()},
      mixed_(contiguous && has_plain_output() ? kept.take({all_.count, out_proj_.in}, layer.setup.dtype)
                                              : layer.take_operand(kept, all_.count, out_proj_.in)) {}

Tensor MixingBlock::keep_matmul_output(ops::Arena& kept, int64_t columns) const {
  return keeps_matmul_outputs() ? kept.take({all_.count, columns}, layer_.setup.dtype) : Tensor();
}

const LayerCache* MixingBlock::cache() const {
  return layer_.input.cache ? &layer_.input.cache->layers[layer_.index - layer_.setup.layers.first] : nullptr;
}

// The norm's kernel also copies `hidden` to kept_input_, as the layer's output will overwrite `hidden`.
ops::Unfinished MixingBlock::project(const Tensor& hidden, const Tensor& normed, Run run,
                                     const Tensor& projected) const {
  const ops::Operand x = layer_.with_fp8(normed);
  ops::fused::add_rms_norm(hidden, {}, norms_[kInputNorm], run == Run::First ? kept_input_ : Tensor(), x,
                           lora_down(in_proj_, all_, run));
  return linear(in_proj_, all_).start_forward(x, kept_lora_down(in_proj_, all_), projected);
}

void MixingBlock::mix(const Tensor& hidden) {
  const ops::Arena::Scope scope(layer_.scratch);
  const Tensor normed = kept_or_new_operand(kept_normed_, all_, hidden_);
  mix_tokens([&](const Tensor& projected) { return project(hidden, normed, Run::First, projected); });
}

void MixingBlock::open_chunk(ops::RowRange rows) {
  Block::open_chunk(rows);
  chunk_mixed_ = chunk_of(mixed_);
}

Residual MixingBlock::forward(const Residual& /*before*/, Run run, const Tensor& output) {
  const ops::Operand mixed = layer_.with_fp8(chunk_mixed_);
  ops::cast_to_fp8(mixed);
  ops::multiply(mixed.values, lora_down(out_proj_, rows_, run));
  return add_branch(mixed, chunk_of(kept_input_), run, output);
}

void MixingBlock::begin_backward() {
  d_mixed_ = kept_or_new({}, all_, out_proj_.in);
  if (layer_.runs_on_labels()) ops::clear(d_mixed_);  // a token that predicts no label gets no gradient
}

// d_mixed = d_branch W. The mixing's own backward pass waits for all the chunks.
void MixingBlock::backward(const ops::Operand& gradient, const ops::LoraProduct& /*next*/) {
  const Linear out_proj = linear(out_proj_, rows_);
  const ops::Operand d_branch = branch_gradient(gradient);
  const Tensor d_chunk = layer_.runs_on_labels() ? kept_or_new({}, rows_, out_proj_.in) : rows_(d_mixed_);
  ops::fused::finish(out_proj.input_gradient(d_branch, d_chunk));
  out_proj.adapter_gradient(chunk_mixed_, kept_lora_down(out_proj_, rows_), d_branch.values);
  if (layer_.runs_on_labels()) layer_.scatter_from_labels(d_chunk, rows_, d_mixed_);
}

// gradient += rms_norm_backward(d_projected W)
void MixingBlock::mix_backward(const ops::Operand& gradient) {
  const Linear in_proj = linear(in_proj_, all_);
  const Tensor normed = kept_or_new_operand(kept_normed_, all_, hidden_);
  const ops::Operand d_projected = layer_.with_fp8(kept_or_new_operand({}, all_, in_proj_.out));
  {  // whatever is recomputed is popped before d_normed takes its memory
    const ops::Arena::Scope scope(layer_.scratch);
    const Project replay = [&](const Tensor& projected) {
      return project(kept_input_, normed, Run::Replay, projected);
    };
    mix_tokens_backward(keeps_matmul_outputs() ? Project() : replay, d_projected,
                        in_proj.lora_down_gradient(d_projected.values));
  }
  restore_normed(kept_input_, normed);
  // Below the first layer there is only the embedding, which is usually frozen.
  const bool wanted = layer_.index > 0 || layer_.embedding_trains;
  const ops::Unfinished d_normed =
      in_proj.input_gradient(d_projected, wanted ? kept_or_new({}, all_, hidden_) : Tensor());
  in_proj.adapter_gradient(normed, kept_lora_down(in_proj_, all_), d_projected.values);
  if (wanted) ops::fused::rms_norm_backward(d_normed, kept_input_, norms_[kInputNorm], gradient, {});
}

}  // namespace finetune
