// Causal self-attention, with H query heads and K key and value heads of size D. block.h has the other letters.
//
//   normed    = rms_norm(input)                       [T, C], if the block has an input norm
//   q, k, v   = linear(normed)                        [T, (H + 2 K) D], in one matmul
//   q, k      = rope(rms_norm(q, k))                  the norms and RoPE are each optional
//   attended  = softmax(scale q k' + causal mask) v   [T, H D], within each row. A sink may join each softmax
//   branch    = linear(attended)                      [N, C]: the per-token part

#include "ops/attention.h"

#include "model/block.h"
#include "ops/fused.h"
#include "ops/tensors.h"

namespace finetune {
namespace {

class AttentionBlock final : public Block {
 public:
  // Attention's result is kept in every mode, since recomputing it costs the square of a row's length.
  AttentionBlock(const AttentionSpec& attention, const LayerContext& layer, size_t position, ops::Arena& kept)
      : Block(layer, position, kept),
        attention_(attention),
        model_(layer.setup.architecture),
        qkv_proj_(spec_.projections[0]),
        o_proj_(spec_.projections[1]),
        all_{0, layer.input.tokens()},
        log_sum_(kept.take({all_.count, model_.heads}, at::kFloat)) {
    const ModelSetup& setup = layer.setup;
    // The GPU libraries' backward passes would copy a result with spare columns. Without those columns, the output
    // projection leaves its adapter to the next block's norm.
    const bool contiguous = setup.target == at::kCUDA && setup.trains && has_plain_output();
    attended_ = contiguous ? kept.take({all_.count, o_proj_.in}, setup.dtype)
                           : layer.take_operand(kept, all_.count, o_proj_.in);
    if (!keeps_matmul_outputs()) return;
    kept_qkv_.values = kept.take({all_.count, qkv_proj_.out}, setup.dtype);
    if (has_qk_norms()) kept_qkv_.raw_qk = kept.take({all_.count, qk_heads() * model_.head_size}, setup.dtype);
  }

  // In generation, k and v also go into the KV cache. A decoding step attends to the cache; a prefill, like training,
  // attends to the micro-batch itself.
  void mix(const Tensor& hidden) override {
    const ops::Arena::Scope scope(layer_.scratch);
    const Tensor qkv = project(hidden, kept_or_new_operand(kept_normed_, all_, hidden_), Run::First).values;
    if (const std::optional<CacheUse>& use = layer_.input.cache) {
      const Tensor cache = use->layers[layer_.index - layer_.setup.layers.first];
      ops::scatter_rows(qkv.slice(1, o_proj_.in), use->positions, cache);
      if (use->decoding) {
        return ops::attend_to_cache(qkv.slice(1, 0, o_proj_.in),
                                    {cache, use->table, use->entries, layer_.input.positions, sinks()},
                                    model_.head_size, style(), attended_);
      }
    }
    layer_.input.attention.forward(qkv, style(), attended_, log_sum_);
    if (attention_.sinks) ops::add_sinks(sinks(), attended_, log_sum_);
  }

  void open_chunk(ops::RowRange rows) override {
    Block::open_chunk(rows);
    chunk_attended_ = chunk_of(attended_);
  }

  Residual forward(const Residual& /*before*/, Run run, const Tensor& output) override {
    const ops::Operand attended = layer_.with_fp8(chunk_attended_);
    ops::cast_to_fp8(attended);
    ops::multiply(attended.values, lora_down(o_proj_, rows_, run));
    return add_branch(attended, chunk_of(kept_input_), run, output);
  }

  void begin_backward() override {
    d_attended_ = kept_or_new({}, all_, o_proj_.in);
    if (layer_.runs_on_labels()) ops::clear(d_attended_);  // a token that predicts no label gets no gradient
  }

  // d_attended = d_branch W_o. Attention mixes tokens, so its own backward pass waits for all the chunks.
  void backward(const ops::Operand& gradient, const ops::LoraProduct& /*next*/) override {
    const Linear o_proj = linear(o_proj_, rows_);
    const ops::Operand d_branch = branch_gradient(gradient);
    const Tensor d_chunk = layer_.runs_on_labels() ? kept_or_new({}, rows_, o_proj_.in) : rows_(d_attended_);
    ops::fused::finish(o_proj.input_gradient(d_branch, d_chunk));
    o_proj.adapter_gradient(chunk_attended_, kept_lora_down(o_proj_, rows_), d_branch.values);
    if (layer_.runs_on_labels()) layer_.scatter_from_labels(d_chunk, rows_, d_attended_);
  }

  // gradient += rms_norm_backward(d_qkv W_qkv)
  void mix_backward(const ops::Operand& gradient) override {
    const Linear qkv_proj = linear(qkv_proj_, all_);
    const Tensor normed = kept_or_new_operand(kept_normed_, all_, hidden_);
    const ops::Operand d_qkv = layer_.with_fp8(kept_or_new_operand({}, all_, qkv_proj_.out));
    {  // a recomputed q, k, v is popped before d_normed takes its memory
      const ops::Arena::Scope scope(layer_.scratch);
      const Qkv qkv = keeps_matmul_outputs() ? kept_qkv_ : project(kept_input_, normed, Run::Replay);
      attend_backward(qkv, d_qkv, qkv_proj.lora_down_gradient(d_qkv.values));
    }
    restore_normed(kept_input_, normed);
    // Below the first layer there is only the embedding, which is usually frozen.
    const bool wanted = layer_.index > 0 || layer_.embedding_trains;
    const ops::Unfinished d_normed = qkv_proj.input_gradient(d_qkv, wanted ? kept_or_new({}, all_, hidden_) : Tensor());
    qkv_proj.adapter_gradient(normed, kept_lora_down(qkv_proj_, all_), d_qkv.values);
    if (wanted) ops::fused::rms_norm_backward(d_normed, kept_input_, norms_[kInputNorm], gradient, {});
  }

 private:
  struct Qkv {
    Tensor values;  // [T, (H + 2 K) D], after RoPE
    Tensor raw_qk;  // [T, (H + K) D], before the norms of q and k, if there are any
  };

  Qkv project(const Tensor& hidden, const Tensor& normed, Run run) const {
    Qkv qkv{kept_or_new(kept_qkv_.values, all_, qkv_proj_.out)};
    if (has_qk_norms()) qkv.raw_qk = kept_or_new(kept_qkv_.raw_qk, all_, qk_heads() * model_.head_size);
    const ops::Arena::Scope scope(layer_.scratch);
    const ops::Operand x = layer_.with_fp8(normed);
    // The norm's kernel also copies `hidden` to kept_input_, as the layer's output will overwrite `hidden`.
    ops::fused::add_rms_norm(hidden, {}, norms_[kInputNorm], run == Run::First ? kept_input_ : Tensor(), x,
                             lora_down(qkv_proj_, all_, run));
    const ops::Unfinished projected =
        linear(qkv_proj_, all_).start_forward(x, kept_lora_down(qkv_proj_, all_), qkv.values);
    if (only_rotates()) {
      ops::fused::rope(projected, angles(), qk_heads(), model_.head_size);
      return qkv;
    }
    ops::fused::finish(projected);
    for_qk_norms([&](const ops::Norm& norm, const auto& columns) {
      ops::add_rms_norm(columns(qkv.values), {}, norm, columns(qkv.raw_qk), columns(qkv.values));
    });
    rotate(qkv.values, ops::Direction::Forward);
    return qkv;
  }

  // Takes d_attended back through attention, RoPE and the norms into d_qkv, and computes `du` from d_qkv.
  void attend_backward(const Qkv& qkv, const ops::Operand& d_qkv, const ops::LoraProduct& du) const {
    std::function<void(const ops::Heads&)> rotate_back;
    if (only_rotates())
      rotate_back = [&](const ops::Heads& d) { ops::fused::rope_backward(d.q, d.k, d.v, angles(), d_qkv, du); };
    layer_.input.attention.backward(d_attended_, qkv.values, attended_, log_sum_, style(), d_qkv.values, rotate_back);
    if (only_rotates()) return;
    rotate(has_qk_norms() ? d_qkv.values : d_qkv, ops::Direction::Backward);
    for_qk_norms([&](const ops::Norm& norm, const auto& columns) {
      const Tensor d_qk = columns(d_qkv.values);
      ops::rms_norm_backward(d_qk, columns(qkv.raw_qk), norm, ops::Write::Replace, d_qk);
    });
    if (has_qk_norms()) ops::cast_to_fp8(d_qkv);
    ops::multiply(d_qkv.values, du);
  }

  // Calls body(norm, columns) for each norm, where columns(x) are the columns of x that the norm covers.
  template <typename Body>
  void for_qk_norms(const Body& body) const {
    int64_t first = 0;
    for (const ops::Norm& norm : std::span(norms_).subspan(kInnerNorms)) {
      body(norm, [&](const Tensor& x) { return x.narrow(1, first, norm.weight.numel()); });
      first += norm.weight.numel();
    }
  }

  // RoPE is a rotation, so its backward pass is the opposite rotation. A query's scale commutes with both.
  void rotate(const ops::Operand& qkv, ops::Direction direction) const {
    const Tensor& scales = layer_.input.query_scales;
    if (scales.defined()) ops::scale_rows(qkv.values.narrow(1, 0, o_proj_.in), scales);
    if (!attention_.rope) return ops::cast_to_fp8(qkv);
    ops::rope(qkv, angles(), qk_heads(), model_.head_size, direction);
  }

  // The open chunk's rows of a tensor that has all T tokens.
  Tensor chunk_of(const Tensor& by_token) const {
    if (!layer_.runs_on_labels()) return rows_(by_token);
    Tensor gathered = kept_or_new_operand({}, rows_, by_token.size(1));
    ops::gather_rows(by_token, rows_(layer_.input.label_tokens), gathered);
    return gathered;
  }

  bool has_qk_norms() const { return norms_.size() > kInnerNorms; }
  // Whether RoPE is all that lies between the q, k, v matmul and attention, so that its fused kernel serves.
  bool only_rotates() const { return attention_.rope && !has_qk_norms() && !layer_.input.query_scales.defined(); }
  Tensor sinks() const { return attention_.sinks ? vectors_.front() : Tensor(); }
  const ops::Angles& angles() const { return layer_.input.angles[*attention_.rope]; }
  int64_t qk_heads() const { return model_.heads + model_.kv_heads; }
  ops::AttentionStyle style() const { return {attention_.scale, attention_.window, attention_.cap}; }

  const AttentionSpec& attention_;
  const Architecture& model_;
  const Projection& qkv_proj_;
  const Projection& o_proj_;
  ops::RowRange all_;
  Tensor log_sum_;   // float32 [T, H]: the log of each softmax's denominator
  Tensor attended_;  // [T, H D]
  Qkv kept_qkv_;
  Tensor chunk_attended_;
  Tensor d_attended_;  // [T, H D], in scratch
};

}  // namespace

std::unique_ptr<Block> make_block(const AttentionSpec& spec, const LayerContext& layer, size_t position,
                                  ops::Arena& kept) {
  return std::make_unique<AttentionBlock>(spec, layer, position, kept);
}

}  // namespace finetune
