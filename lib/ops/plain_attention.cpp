#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>

#include <bit>

#include "kernels/attention.h"
#include "ops/attention.h"
#include "ops/matmul.h"

// Attention by batched matmuls and a softmax. A call's queries are cut into equal chunks that ignore the ends of rows,
// and each chunk is multiplied by the range of keys that any of its queries sees. So the number of launches depends on
// the tokens and not on the rows, and the matmuls have few shapes.
namespace finetune::ops::plain_attention {
namespace {

// Which keys the rows of a chunk of scores see. kernels/attention.h has the rule.
struct ScoreMask {
  Tensor spans;   // int64 [queries, 2]
  int64_t group;  // query heads to a key head
  int64_t first_key;
  int64_t keys;
  AttentionStyle style;

  kernels::ScoreMask for_kernel() const {
    const auto scale = static_cast<float>(style.scale);
    return {raw(spans), spans.size(0), group, first_key, keys, style.window, scale, static_cast<float>(style.soft_cap)};
  }
};

// True for each masked score, in some rows of the scores.
Tensor hidden_keys(const ScoreMask& mask, RowRange rows, int64_t columns) {
  const auto options = mask.spans.options();
  const Tensor queries = at::arange(rows.first, rows.end(), options).div_(mask.group, "floor");
  const Tensor spans = mask.spans.index_select(0, queries.remainder_(mask.spans.size(0)));
  const Tensor position = spans.narrow(1, 1, 1);
  Tensor first = spans.narrow(1, 0, 1);
  if (mask.style.window > 0) first = first.maximum(position + (1 - mask.style.window));
  const Tensor keys = at::arange(mask.first_key, mask.first_key + columns, options);
  return keys.lt(first).logical_or_(keys.gt(position.clamp_max(mask.keys - 1)));
}

Tensor capped(const Tensor& scores, const AttentionStyle& style) {
  const double cap = style.soft_cap;
  return cap > 0 ? (scores * (style.scale / cap)).tanh_().mul_(cap) : scores * style.scale;
}

// The softmax of float32 `scores`: [rows, keys], in multiples of 4 and of 8. `log_sum` is float32 [rows].
void attention_weights(const Tensor& scores, const ScoreMask& mask, const Tensor& weights, const Tensor& log_sum) {
  const auto kernel = bind_kernel(kernels::attention_weights, scores, mask, weights, log_sum);
  const auto reference = [&](RowRange rows) {
    const Tensor hidden = hidden_keys(mask, rows, scores.size(1));
    const Tensor seen = capped(rows(scores), mask.style).masked_fill_(hidden, -INFINITY);
    rows(log_sum).copy_(seen.logsumexp(1));
    rows(weights).copy_(seen.sub_(rows(log_sum).unsqueeze(1)).exp_().masked_fill_(hidden, 0));
  };
  dispatch_rows("attention's softmax", weights, kernel, {}, reference, log_sum);
}

// Recomputes the weights, and writes the scores' gradient. `result` and `d_out` have a row for each row of scores.
void attention_weights_backward(const Tensor& scores, const ScoreMask& mask, const Tensor& d_weights,
                                const Attended& result, const Tensor& d_out, const Tensor& weights,
                                const Tensor& d_scores) {
  const AttentionStyle& style = mask.style;
  const auto known = [&] {
    return kernels::AttentionResult{raw(d_weights), raw(result.out), raw(d_out), raw(result.log_sum)};
  };
  const auto kernel = bind_kernel(kernels::attention_weights_backward, scores, mask, known, weights, d_scores);
  const auto reference = [&](RowRange rows) {
    const Tensor values = capped(rows(scores), style);
    const Tensor weight =
        (values - rows(result.log_sum).unsqueeze(1)).exp_().masked_fill_(hidden_keys(mask, rows, scores.size(1)), 0);
    const Tensor dots = (rows(d_out).to(at::kFloat) * rows(result.out)).sum(1, /*keepdim=*/true);
    const Tensor gradient = (rows(d_weights) - dots).mul_(weight).mul_(style.scale);
    if (style.soft_cap > 0) gradient.mul_(1 - values.div_(style.soft_cap).square_());
    rows(weights).copy_(weight);
    rows(d_scores).copy_(gradient);
  };
  dispatch_rows("the gradient of attention's softmax", d_scores, kernel, {}, reference, weights);
}

constexpr int64_t kLeastChunk = 32;

struct Sizes {
  int64_t causal_chunk;  // the most queries in a chunk. Half of a chunk's scores with its own keys are masked
  int64_t prefix_chunk;
  int64_t key_multiple;  // a chunk's keys are padded to it
  int64_t scores;        // the most scores that a chunk should have
};

// A GPU's costs are launches and new shapes, so its chunks are large. A CPU's cost is the masked scores.
Sizes sizes_on(at::DeviceType device) {
  return device == at::kCUDA ? Sizes{768, 4096, 256, 32 << 20} : Sizes{64, 64, 8, 4 << 20};
}

// In a causal call, a chunk sees its own keys, and at most the longest row's keys before them.
int64_t most_keys(at::DeviceType device, bool causal, int64_t chunk, int64_t longest_key) {
  return round_up(longest_key + (causal ? chunk : 0), sizes_on(device).key_multiple);
}

int64_t largest_chunk(at::DeviceType device, bool causal, int64_t tokens) {
  const int64_t most = causal ? sizes_on(device).causal_chunk : sizes_on(device).prefix_chunk;
  return std::clamp(static_cast<int64_t>(std::bit_ceil<uint64_t>(tokens)), kLeastChunk, most);
}

// One call's tensors, laid out for matmuls whose batch is the key heads. Within a key head and a chunk, the query heads
// of its group are further rows: [chunks, key heads, chunk * group, head size].
class Layout {
 public:
  Layout(const AttentionRows& rows, const Heads& in, const AttentionStyle& style)
      : rows_(rows), in_(in), style_(style) {}

  // Zeros for `count` tensors like the queries, one after another in the batch.
  Tensor take_like_queries(int64_t count = 1) const {
    return at::zeros({chunks_, count * kv_heads_, rows_.chunk * group_, in_.q.size(2)}, in_.q.options());
  }
  Tensor take_log_sums(double value) const {
    return at::full({chunks_, kv_heads_, rows_.chunk * group_, 1}, value, in_.q.options().dtype(at::kFloat));
  }
  // [2 * key heads, keys and padding, head size], for k and then v.
  Tensor take_like_keys(at::ScalarType dtype) const {
    return at::zeros({2 * kv_heads_, in_.k.size(0) + key_multiple_, in_.k.size(2)}, in_.k.options().dtype(dtype));
  }
  // Flat, for `count` matrices of any chunk's scores.
  Tensor take_scores(int64_t count, at::ScalarType dtype) const {
    const int64_t keys = most_keys(in_.q.device().type(), rows_.causal, rows_.chunk, rows_.longest_key);
    return at::empty({count * in_.q.size(1) * rows_.chunk * keys}, in_.q.options().dtype(dtype));
  }
  Tensor scores_in(const Tensor& flat, int64_t count, RowRange keys) const {
    const int64_t rows = rows_.chunk * group_;
    ensure(rows % 4 == 0 && keys.count % 8 == 0, "scores come in whole packs");
    return flat.narrow(0, 0, count * kv_heads_ * rows * keys.count).view({count * kv_heads_, rows, keys.count});
  }

  // The first or second tensor of a batch that holds two.
  Tensor half(const Tensor& both, int64_t which) const { return both.narrow(-3, which * kv_heads_, kv_heads_); }
  // As [keys, key heads, head size].
  Tensor by_key(const Tensor& both, int64_t which) const {
    return half(both, which).narrow(1, 0, in_.k.size(0)).transpose(0, 1);
  }
  Tensor keys_and_values() const {
    Tensor both = take_like_keys(in_.k.scalar_type());
    by_key(both, 0).copy_(in_.k);
    by_key(both, 1).copy_(in_.v);
    return both;
  }

  // Copies into the chunked layout, and back. `by_token` is [tokens, heads, width].
  void gather(const Tensor& by_token, const Tensor& chunked) const {
    pair_up(by_token, chunked, [](const Tensor& from, const Tensor& to) { to.copy_(from); });
  }
  Tensor scattered(const Tensor& chunked) const {
    Tensor by_token = at::empty({in_.q.size(0), in_.q.size(1), chunked.size(3)}, chunked.options());
    pair_up(by_token, chunked, [](const Tensor& to, const Tensor& from) { to.copy_(from); });
    return by_token;
  }

  // Calls body(chunk, its keys, its mask) for each chunk that sees any key.
  template <typename Body>
  void for_each_chunk(Body body) const {
    const int64_t keys = in_.k.size(0);
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const RowRange queries{chunk * rows_.chunk, rows_.chunk};
      int64_t first = keys;
      int64_t end = 0;
      for (int64_t query = queries.first; query < queries.end(); ++query) {
        const int64_t position = rows_.spans[(2 * query) + 1];
        const int64_t from = std::max(rows_.spans[2 * query], style_.window > 0 ? position + 1 - style_.window : 0);
        if (from >= std::min(position + 1, keys)) continue;
        first = std::min(first, from);
        end = std::max(end, std::min(position + 1, keys));
      }
      if (first >= end) continue;
      body(chunk, RowRange{first, round_up(end - first, key_multiple_)},
           ScoreMask{queries(rows_.spans_on_device), group_, first, keys, style_});
    }
  }

 private:
  // Calls body(view of by_token, matching view of chunked), for the whole chunks and then for the partial chunk.
  template <typename Body>
  void pair_up(const Tensor& by_token, const Tensor& chunked, Body body) const {
    const Tensor tokens = by_token.unflatten(1, {kv_heads_, group_});
    const Tensor chunks = chunked.unflatten(2, {rows_.chunk, group_}).transpose(1, 2);
    const int64_t whole = tokens.size(0) / rows_.chunk;
    const int64_t rest = tokens.size(0) % rows_.chunk;
    if (whole > 0) body(tokens.narrow(0, 0, whole * rows_.chunk).unflatten(0, {whole, -1}), chunks.narrow(0, 0, whole));
    if (rest > 0) body(tokens.narrow(0, whole * rows_.chunk, rest), chunks[whole].narrow(0, 0, rest));
  }

  const AttentionRows& rows_;
  const Heads& in_;
  const AttentionStyle& style_;
  int64_t kv_heads_ = in_.k.size(1);
  int64_t group_ = in_.q.size(1) / kv_heads_;
  int64_t chunks_ = std::ssize(rows_.spans) / 2 / rows_.chunk;
  int64_t key_multiple_ = sizes_on(in_.q.device().type()).key_multiple;
};

Tensor flat_rows(const Tensor& batched) { return batched.flatten(0, 1); }
Tensor some_keys(const Tensor& by_head, RowRange keys) { return by_head.narrow(1, keys.first, keys.count); }

}  // namespace

int64_t chunk_for(const AttentionSetup& setup, bool causal, int64_t tokens, int64_t longest_key) {
  int64_t chunk = largest_chunk(setup.device, causal, tokens);
  while (chunk >= 2 * kLeastChunk &&
         setup.heads * chunk * most_keys(setup.device, causal, chunk, longest_key) > sizes_on(setup.device).scores) {
    chunk /= 2;
  }
  return chunk;
}

// The backward pass holds the scores and the weights' gradient in float32, and the weights and the scores' gradient as
// stored. Shorter rows may get larger chunks, but never more scores than the limit.
int64_t scores_bytes(const AttentionSetup& setup, bool causal, int64_t tokens, int64_t longest_key) {
  const auto scores = [&](int64_t chunk) {
    return setup.heads * chunk * most_keys(setup.device, causal, chunk, longest_key);
  };
  const int64_t limited = std::min(scores(largest_chunk(setup.device, causal, tokens)), sizes_on(setup.device).scores);
  const int64_t most = std::max(limited, scores(chunk_for(setup, causal, tokens, longest_key)));
  // A CPU's matmul makes float32 copies, for one key head at a time.
  const int64_t copies = setup.device == at::kCUDA || setup.element_size == 4
                             ? 0
                             : 4 * ((most / setup.kv_heads) + (longest_key * setup.head_size));
  return (most * (8 + (2 * setup.element_size))) + copies + reference_workspace_bytes(setup.device, most, 1);
}

int64_t most_padding(const AttentionSetup& setup, int64_t tokens) {
  return std::max(largest_chunk(setup.device, false, tokens), sizes_on(setup.device).key_multiple);
}

Attended forward(const AttentionRows& rows, const Heads& in, const AttentionStyle& style) {
  const Layout layout(rows, in, style);
  const Tensor q = layout.take_like_queries();
  const Tensor out = layout.take_like_queries();
  const Tensor log_sum = layout.take_log_sums(-INFINITY);
  const Tensor kv = layout.keys_and_values();
  const Tensor wide_scratch = layout.take_scores(1, at::kFloat);
  const Tensor narrow_scratch = layout.take_scores(1, in.q.scalar_type());
  layout.gather(in.q, q);
  layout.for_each_chunk([&](int64_t chunk, RowRange keys, const ScoreMask& mask) {
    const Tensor scores = layout.scores_in(wide_scratch, 1, keys);
    const Tensor weights = layout.scores_in(narrow_scratch, 1, keys);
    matmul(q[chunk], some_keys(layout.half(kv, 0), keys).mT(), scores);
    attention_weights(flat_rows(scores), mask, flat_rows(weights), log_sum[chunk].view(-1));
    matmul(weights, some_keys(layout.half(kv, 1), keys), out[chunk]);
  });
  return {layout.scattered(out), layout.scattered(log_sum).squeeze(2)};
}

// Of the five matmuls, two pairs have the same shapes, and so are one launch each:
//   [scores; d_weights] = [q; d_out] [k; v]'      [dk; dv] += [d_scores; weights]' [q; d_out]      dq = d_scores k
Heads backward(const AttentionBackward& call) {
  const auto& [rows, in, style, result, d_out] = call;
  const Layout layout(rows, in, style);
  const Tensor q_and_d_out = layout.take_like_queries(2);
  const Tensor out = layout.take_like_queries();
  const Tensor dq = layout.take_like_queries();
  const Tensor log_sum = layout.take_log_sums(0);
  const Tensor kv = layout.keys_and_values();
  const Tensor d_kv = layout.take_like_keys(at::kFloat);
  const Tensor wide_scratch = layout.take_scores(2, at::kFloat);
  const Tensor narrow_scratch = layout.take_scores(2, in.q.scalar_type());
  layout.gather(in.q, layout.half(q_and_d_out, 0));
  layout.gather(d_out, layout.half(q_and_d_out, 1));
  layout.gather(result.out, out);
  layout.gather(result.log_sum.unsqueeze(2), log_sum);
  layout.for_each_chunk([&](int64_t chunk, RowRange keys, const ScoreMask& mask) {
    const Tensor wide = layout.scores_in(wide_scratch, 2, keys);
    const Tensor narrow = layout.scores_in(narrow_scratch, 2, keys);
    const auto rows_of = [&](const Tensor& both, int64_t which) { return flat_rows(layout.half(both, which)); };
    matmul(q_and_d_out[chunk], some_keys(kv, keys).mT(), wide);
    attention_weights_backward(rows_of(wide, 0), mask, rows_of(wide, 1),
                               {flat_rows(out[chunk]), log_sum[chunk].view(-1)}, rows_of(q_and_d_out[chunk], 1),
                               rows_of(narrow, 1), rows_of(narrow, 0));
    matmul(narrow.mT(), q_and_d_out[chunk], some_keys(d_kv, keys), some_keys(d_kv, keys));
    matmul(layout.half(narrow, 0), some_keys(layout.half(kv, 0), keys), dq[chunk]);
  });
  return {layout.scattered(dq), layout.by_key(d_kv, 0), layout.by_key(d_kv, 1)};
}

}  // namespace finetune::ops::plain_attention
