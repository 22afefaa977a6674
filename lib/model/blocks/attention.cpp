// Causal self-attention, with H query heads and K key and value heads of size D. mixing_block.h has the steps around
// it.
//
//   q, k, v   = projected                             [T, (H + 2 K) D]
//   q, k      = rope(rms_norm(q, k))                  the norms and RoPE are each optional, and v may have a norm too
//   attended  = softmax(scale q k' + causal mask) v   [T, H D], within each row. A sink may join each softmax
//   mixed     = attended, or attended * sigmoid(gate)
//
// A projection may also have a gate after each query head, or lack v, or lack both k and v. Its parts are then copied
// to their places in q, k, v.

#include "ops/attention.h"

#include "model/mixing_block.h"
#include "ops/fused.h"

namespace finetune {
namespace {

class AttentionBlock final : public MixingBlock {
 public:
  // Attention's result is kept in every mode, since recomputing it costs the square of a row's length. The GPU
  // libraries' backward passes would copy a result with spare columns.
  AttentionBlock(const AttentionSpec& attention, const LayerContext& layer, size_t position, ops::Arena& kept)
      : MixingBlock(layer, position, kept,
                    /*contiguous=*/layer.setup.target == at::kCUDA && layer.setup.trains && !attention.gated),
        attention_(attention),
        heads_(layer.setup.architecture.heads),
        q_{0, out_proj_.in},
        kv_{q_.count, attention.key_value_width()},
        log_sum_(kept.take({all_.count, heads_}, at::kFloat)),
        attended_(attention.gated ? kept.take({all_.count, q_.count}, layer.setup.dtype) : mixed_),
        kept_{keep_matmul_output(kept, kv_.end()),
              has_inner_norms() ? keep_matmul_output(kept, normed_width()) : Tensor(),
              attention.gated ? keep_matmul_output(kept, q_.count) : Tensor()} {}

 private:
  using Keys = AttentionSpec::Keys;

  struct Qkv {
    Tensor values;  // [T, (H + 2 K) D], after RoPE
    Tensor raw;     // the columns that have norms, before those
    Tensor gates;   // [T, H D]
  };

  // In generation, k and v also go into the KV cache. A decoding step attends to the cache; a prefill, like training,
  // attends to the micro-batch itself.
  void mix_tokens(const Project& project) override {
    const Qkv qkv = compute_qkv(project);
    if (attention_.keys == Keys::Given) ops::copy(kv_.columns(qkv.values), shared(layer_.input.shared.keys));
    const std::optional<CacheUse>& use = layer_.input.cache;
    if (use && cache()->is_written) ops::scatter_rows(kv_.columns(qkv.values), use->positions, cache()->keys);
    if (use && use->decoding) {
      ops::attend_to_cache(q_.columns(qkv.values),
                           {cache()->keys, use->table, use->entries, layer_.input.positions, sinks()},
                           attention_.head_size, style(), attended_);
    } else {
      calls().forward(qkv.values, style(), attended_, log_sum_);
      if (attention_.sinks) ops::add_sinks(sinks(), attended_, log_sum_);
    }
    if (attention_.gated) ops::gate(ops::Gate::Sigmoid, attended_, qkv.gates, mixed_);
  }

  Qkv compute_qkv(const Project& project) const {
    Qkv qkv{kept_or_new(kept_.values, all_, kv_.end())};
    if (has_inner_norms()) qkv.raw = kept_or_new(kept_.raw, all_, normed_width());
    if (attention_.gated) qkv.gates = kept_or_new(kept_.gates, all_, q_.count);
    const ops::Arena::Scope scope(layer_.scratch);
    const ops::Unfinished projected = project(is_rearranged() ? kept_or_new({}, all_, in_proj_.out) : qkv.values);
    if (only_rotates()) {
      ops::fused::rope(projected, angles(), rotated_heads(), attention_.head_size);
      return qkv;
    }
    ops::fused::finish(projected);
    if (is_rearranged()) {
      for_projected_parts(projected.values, qkv.values, qkv.gates,
                          [](const Tensor& part, const Tensor& place) { ops::copy(part, place); });
    }
    if (attention_.values_are_keys) ops::copy(k_of(qkv.values), v_of(qkv.values));
    if (attention_.keys == Keys::Taken) ops::copy(shared(layer_.input.shared.keys), kv_.columns(qkv.values));
    for_inner_norms([&](const ops::Norm& norm, ops::RowRange part) {
      ops::add_rms_norm(part.columns(qkv.values), {}, norm, part.columns(qkv.raw), part.columns(qkv.values));
    });
    rotate(qkv.values, ops::Direction::Forward);
    return qkv;
  }

  void mix_tokens_backward(const Project& replay, const ops::Operand& d_projected,
                           const ops::LoraProduct& du) override {
    const Qkv qkv = replay ? compute_qkv(replay) : kept_;
    if (only_rotates()) {
      return calls().backward(
          d_mixed_, qkv.values, attended_, log_sum_, style(), d_projected.values,
          [&](const ops::Heads& d) { ops::fused::rope_backward(d.q, d.k, d.v, angles(), d_projected, du); });
    }
    const Tensor d_gates = attention_.gated ? kept_or_new({}, all_, q_.count) : Tensor();
    if (attention_.gated) ops::gate_backward(ops::Gate::Sigmoid, d_mixed_, attended_, qkv.gates, d_mixed_, d_gates);
    const Tensor d_qkv = is_rearranged() ? kept_or_new({}, all_, kv_.end()) : d_projected.values;
    calls().backward(d_mixed_, qkv.values, attended_, log_sum_, style(), d_qkv);
    if (attention_.keys == Keys::Taken) ops::add(kv_.columns(d_qkv), shared(layer_.input.shared.d_keys));
    if (attention_.keys == Keys::Given) ops::add(shared(layer_.input.shared.d_keys), kv_.columns(d_qkv));
    rotate(d_qkv, ops::Direction::Backward);
    for_inner_norms([&](const ops::Norm& norm, ops::RowRange part) {
      ops::rms_norm_backward(part.columns(d_qkv), part.columns(qkv.raw), norm, ops::Write::Replace,
                             part.columns(d_qkv));
    });
    if (attention_.values_are_keys) ops::add(v_of(d_qkv), k_of(d_qkv));
    if (is_rearranged()) {
      for_projected_parts(d_projected.values, d_qkv, d_gates,
                          [](const Tensor& part, const Tensor& place) { ops::copy(place, part); });
    }
    ops::cast_to_fp8(d_projected);
    ops::multiply(d_projected.values, du);
  }

  // Calls body(a part of the projection, that part's place in `qkv` or `gates`).
  template <typename Body>
  void for_projected_parts(const Tensor& projected, const Tensor& qkv, const Tensor& gates, const Body& body) const {
    const auto by_head = [&](const Tensor& x) { return x.unflatten(1, {heads_, -1}); };
    const int64_t first = attention_.gated ? 2 * q_.count : 0;  // of the columns that keep their order
    if (attention_.gated) {
      const auto halves = by_head(projected.narrow(1, 0, first)).chunk(2, 2);
      body(halves[0], by_head(q_.columns(qkv)));
      body(halves[1], by_head(gates));
    }
    body(projected.slice(1, first), qkv.narrow(1, first / 2, in_proj_.out - first));
  }

  // Calls body(norm, the columns of q, k, v that the norm covers).
  template <typename Body>
  void for_inner_norms(const Body& body) const {
    int64_t first = 0;
    for (const ops::Norm& norm : std::span(norms_).subspan(kInnerNorms)) {
      body(norm, ops::RowRange{first, norm.weight.numel()});
      first += norm.weight.numel();
    }
  }

  int64_t normed_width() const {
    int64_t width = 0;
    for_inner_norms([&](const ops::Norm& /*norm*/, ops::RowRange part) { width = part.end(); });
    return width;
  }

  // RoPE is a rotation, so its backward pass is the opposite rotation. A query's scale commutes with both.
  void rotate(const Tensor& qkv, ops::Direction direction) const {
    if (const Tensor& scales = layer_.input.query_scales; scales.defined()) ops::scale_rows(q_.columns(qkv), scales);
    if (attention_.rope) ops::rope(qkv, angles(), rotated_heads(), attention_.head_size, direction);
  }

  Tensor k_of(const Tensor& qkv) const { return qkv.narrow(1, kv_.first, kv_.count / 2); }
  Tensor v_of(const Tensor& qkv) const { return qkv.slice(1, kv_.first + (kv_.count / 2)); }
  Tensor shared(const Tensor& all) const { return all.narrow(1, attention_.first_shared, kv_.count); }
  bool has_inner_norms() const { return norms_.size() > kInnerNorms; }
  bool is_rearranged() const { return in_proj_.out != kv_.end(); }
  // Whether RoPE is all that lies between the matmul and attention, so that its fused kernel serves.
  bool only_rotates() const {
    return attention_.rope && !has_inner_norms() && !layer_.input.query_scales.defined() && !is_rearranged() &&
           attention_.keys == Keys::Own;
  }
  Tensor sinks() const { return attention_.sinks ? vectors_.front() : Tensor(); }
  const ops::Angles& angles() const { return layer_.input.angles[*attention_.rope]; }
  int64_t rotated_heads() const { return heads_ + (attention_.keys == Keys::Taken ? 0 : attention_.kv_heads); }
  ops::AttentionStyle style() const {
    return {attention_.scale, attention_.window, attention_.cap, layer_.setup.sees_both_ways(attention_)};
  }
  ops::Attention& calls() const { return layer_.input.attention[layer_.setup.attention_of(attention_)]; }

  const AttentionSpec& attention_;
  int64_t heads_;
  ops::RowRange q_;  // the columns in q, k, v
  ops::RowRange kv_;
  Tensor log_sum_;   // float32 [T, H]: the log of each softmax's denominator
  Tensor attended_;  // [T, H D]
  Qkv kept_;
};

}  // namespace

std::unique_ptr<Block> make_block(const AttentionSpec& spec, const LayerContext& layer, size_t position,
                                  ops::Arena& kept) {
  return std::make_unique<AttentionBlock>(spec, layer, position, kept);
}

}  // namespace finetune
