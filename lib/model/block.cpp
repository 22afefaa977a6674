#include "model/block.h"

#include "kernels/random.h"
#include "ops/tensors.h"

namespace finetune {

using ops::Direction;
using ops::Operand;
using ops::RowRange;
using Scope = ops::Arena::Scope;

Tensor RankContext::take_operand(ops::Arena& arena, int64_t rows, int64_t columns) const {
  return ops::narrow(arena.take({rows, columns + spare}, setup.dtype), 1, 0, columns);
}

Operand RankContext::with_fp8(const Tensor& values) const {
  if (dequantiser.form() != Dequantiser::Form::Fp8) return values;
  return {values, scratch.take(values.sizes(), at::kFloat8_e4m3fn), scratch.take({values.size(0)}, at::kFloat)};
}

// Where rows branch from a shared prefix, its last token predicts a label in each row, and gets the gradients' sum.
void LayerContext::scatter_from_labels(const Tensor& by_label, RowRange rows, const Tensor& by_token) const {
  (input.branches ? ops::scatter_add_rows : ops::scatter_rows)(by_label, rows(input.label_tokens), by_token);
}

// LoRA's x A' is kept in every mode, as it is narrow and has the dropout mask in it.
Block::Block(const LayerContext& layer, size_t position, ops::Arena& kept)
    : layer_(layer),
      spec_(layer.setup.architecture.layer(layer.index).blocks[position]),
      norms_(layer.base.vectors(layer.index).norms[position]),
      vectors_(layer.base.vectors(layer.index).others[position]),
      hidden_(layer.setup.architecture.hidden),
      ends_layer_(position + 1 == layer.setup.architecture.layer(layer.index).blocks.size()) {
  const ModelSetup& setup = layer.setup;
  for (const Projection& projection : spec_.projections) {
    const int64_t lora_ranks = ops::round_up(layer.gradients[projection.site].lora_ranks(), setup.lora_rank_multiple());
    const bool has_one = lora_ranks > 0 && projection.role != ModuleRole::Experts;
    kept_lora_down_.push_back(has_one ? kept.take({rows_of(projection), lora_ranks}, setup.dtype) : Tensor());
  }
  const Projection& first = spec_.projections.front();
  if (first.before_mixing || keeps_matmul_outputs()) kept_input_ = kept.take({rows_of(first), hidden_}, setup.dtype);
  if (has_output_norm() && keeps_matmul_outputs())
    kept_branch_ = kept.take({layer.output_tokens(), hidden_}, setup.dtype);
  kept_normed_ = keep_input_of(first, kept);
}

void Block::open_chunk(RowRange rows) {
  rows_ = rows;
  if (has_output_norm()) branch_ = kept_or_new(kept_branch_, rows, hidden_);
}

int64_t Block::rows_of(const Projection& projection) const {
  return projection.before_mixing ? layer_.input.tokens() : layer_.output_tokens();
}

Tensor Block::keep_input_of(const Projection& projection, ops::Arena& kept) const {
  const bool adapted = layer_.gradients[projection.site].lora_ranks() > 0;
  if (!adapted || layer_.setup.recompute[layer_.index] != Recompute::None) return {};
  return layer_.take_operand(kept, rows_of(projection), projection.in);
}

Tensor Block::kept_or_new(const Tensor& kept, RowRange rows, int64_t columns) const {
  return kept.defined() ? rows(kept) : layer_.scratch.take({rows.count, columns}, layer_.setup.dtype);
}

Tensor Block::kept_or_new_operand(const Tensor& kept, RowRange rows, int64_t columns) const {
  return kept.defined() ? rows(kept) : layer_.take_operand(layer_.scratch, rows.count, columns);
}

Tensor Block::chunk_of(const Tensor& by_token) const {
  if (!layer_.runs_on_labels()) return rows_(by_token);
  Tensor gathered = kept_or_new_operand({}, rows_, by_token.size(1));
  ops::gather_rows(by_token, rows_(layer_.input.label_tokens), gathered);
  return gathered;
}

// A dropout mask is a hash of the seed, the layer, the site, the module, the token's key and the channel. So the
// backward pass draws the mask again rather than storing it, and masks do not depend on how rows were packed.
Linear Block::linear(const Projection& projection, RowRange rows) const {
  const MicroBatchInput& input = layer_.input;
  const Tensor& keys =
      !projection.before_mixing && layer_.runs_on_labels() ? input.label_dropout_keys : input.dropout_keys;
  return {layer_.dequantiser[projection],
          layer_.gradients[projection.site],
          layer_.base.vectors(layer_.index).biases[projection.site],
          {rows(keys), kernels::hash_combine(layer_.seed, projection.site), layer_.dropout},
          layer_.scratch};
}

Tensor Block::kept_lora_down(const Projection& projection, RowRange rows) const {
  return rows(kept_lora_down_[projection.site - spec_.projections.front().site]);
}

ops::LoraProduct Block::lora_down(const Projection& projection, RowRange rows, Run run) const {
  return run == Run::First ? linear(projection, rows).lora_down(kept_lora_down(projection, rows)) : ops::LoraProduct{};
}

void Block::restore_normed(const Tensor& input, const Tensor& normed) const {
  if (kept_lora_down_.front().defined() && keeps_matmul_outputs() && !kept_normed_.defined())
    ops::rms_norm(input, norms_[kInputNorm], normed);
}

Residual Block::add_branch(const Operand& x, const Tensor& residual, Run run, const Tensor& output) const {
  if (stops_early(run)) return {};
  const Linear last = linear(spec_.projections.back(), rows_);
  const Tensor u = kept_lora_down(spec_.projections.back(), rows_);
  if (!has_plain_output()) {
    const Tensor raw = raw_branch(output);
    last.forward(x, u, raw);
    return finish_branch(raw, residual, run, output);
  }
  if (!ends_layer_) return {residual, last.start_forward(x, u, kept_or_new({}, rows_, hidden_))};
  last.forward(x, u, output, residual);  // the matmul adds the residual as it writes
  return {output};
}

Tensor Block::raw_branch(const Tensor& output) const {
  if (has_output_norm()) return branch_;
  return ends_layer_ ? output : kept_or_new({}, rows_, hidden_);
}

Residual Block::finish_branch(const Tensor& raw, const Tensor& residual, Run run, const Tensor& output) const {
  if (ends_layer_ && run == Run::Replay) return {};  // the norm's backward pass needs only its input
  Tensor branch = raw;
  if (has_output_norm()) {
    branch = ends_layer_ ? output : kept_or_new({}, rows_, hidden_);
    ops::rms_norm(raw, norms_[kOutputNorm], branch);
  }
  ops::scale(branch, spec_.output_scale);
  if (!ends_layer_) return {residual, branch};
  ops::add(residual, output);
  return {output};
}

ops::LoraProduct Block::lora_gradient_from_next_block(const Operand& gradient) const {
  if (!has_plain_output()) return {};
  return linear(spec_.projections.back(), rows_).lora_down_gradient(gradient.values);
}

void Block::raw_branch_gradient(const Tensor& gradient, const Operand& result) const {
  if (has_output_norm()) {
    ensure(spec_.output_scale == 1, "a block does not both norm and scale its output");
    return ops::rms_norm_backward(gradient, branch_, norms_[kOutputNorm], ops::Write::Replace, result);
  }
  ops::copy(gradient, result.values);
  ops::scale(result.values, spec_.output_scale);
  ops::cast_to_fp8(result);
}

Operand Block::branch_gradient(const Operand& gradient) const {
  if (has_plain_output() && !ends_layer_) return gradient;  // the next block has computed the product
  Operand result = has_plain_output() ? gradient : layer_.with_fp8(kept_or_new_operand({}, rows_, hidden_));
  if (!has_plain_output()) raw_branch_gradient(gradient.values, result);
  ops::multiply(result.values, linear(spec_.projections.back(), rows_).lora_down_gradient(result.values));
  return result;
}

Layer::Layer(const LayerContext& layer, ops::Arena& kept) : layer_(layer) {
  for (const BlockSpec& block : layer.setup.architecture.layer(layer.index).blocks) {
    const auto make = [&](const auto& spec) { return make_block(spec, layer, blocks_.size(), kept); };
    blocks_.push_back(std::visit(make, block.kind));
  }
}

// Each advance() waits for the dequantised weights of one phase, and starts on those of the next.
void Layer::forward(const Tensor& hidden) const {
  layer_.dequantiser.advance(layer_.index, Dequantiser::Phase::Mixing, Direction::Forward);
  blocks_.front()->mix(hidden);
  layer_.dequantiser.advance(layer_.index, Dequantiser::Phase::PerToken, Direction::Forward);
  ops::for_chunks(layer_.output_tokens(), layer_.setup.chunk_tokens, [&](RowRange rows) {
    const Scope scope(layer_.scratch);
    for (const auto& block : blocks_) block->open_chunk(rows);
    run_chunk(Block::Run::First, rows(hidden));
    scale_output(rows(hidden));
  });
  if (layer_.is_last() && !layer_.runs_on_labels()) move_to_labels(hidden);
}

void Layer::scale_output(const Tensor& values) const {
  if (layer_.setup.architecture.scales_layers)
    ops::scale_columns(values, layer_.base.vectors(layer_.index).others.back().back(), values);
}

void Layer::move_to_labels(const Tensor& hidden) const {
  const Scope scope(layer_.scratch);
  const RowRange labels{0, layer_.input.labels.size(0)};
  const Tensor by_label = layer_.scratch.take({labels.count, hidden.size(1)}, layer_.setup.dtype);
  ops::gather_rows(hidden, layer_.input.label_tokens, by_label);
  ops::copy(by_label, labels(hidden));
}

void Layer::move_from_labels(const Tensor& gradient) const {
  const Scope scope(layer_.scratch);
  const RowRange labels{0, layer_.input.labels.size(0)};
  const Tensor by_label = layer_.scratch.take({labels.count, gradient.size(1)}, layer_.setup.dtype);
  ops::copy(labels(gradient), by_label);
  ops::clear(gradient);
  layer_.scatter_from_labels(by_label, labels, gradient);
}

void Layer::run_chunk(Block::Run run, const Tensor& output) const {
  const Scope scope(layer_.scratch);
  Residual residual;
  for (const auto& block : blocks_) residual = block->forward(residual, run, output);
}

// A residual connection passes the gradient on unchanged, so each block just adds its share in place.
void Layer::backward(const Operand& gradient) const {
  const Scope scope(layer_.scratch);
  if (layer_.is_last() && !layer_.runs_on_labels()) {
    move_from_labels(gradient.values);
    ops::cast_to_fp8(gradient);
  }
  blocks_.front()->begin_backward();
  layer_.dequantiser.advance(layer_.index, Dequantiser::Phase::PerToken, Direction::Backward);
  ops::for_chunks(layer_.output_tokens(), layer_.setup.chunk_tokens, [&](RowRange rows) {
    const Scope one_chunk(layer_.scratch);
    const Operand chunk = rows(gradient);
    scale_output(chunk.values);
    if (layer_.setup.architecture.scales_layers) ops::cast_to_fp8(chunk);
    for (const auto& block : blocks_) block->open_chunk(rows);
    if (layer_.setup.replays(layer_.index)) run_chunk(Block::Run::Replay, {});
    for (size_t i = blocks_.size(); i-- > 0;)
      blocks_[i]->backward(chunk, i > 0 ? blocks_[i - 1]->lora_gradient_from_next_block(chunk) : ops::LoraProduct{});
  });
  if (layer_.runs_on_labels()) move_from_labels(gradient.values);
  layer_.dequantiser.advance(layer_.index, Dequantiser::Phase::Mixing, Direction::Backward);
  blocks_.front()->mix_backward(gradient);
}

}  // namespace finetune
