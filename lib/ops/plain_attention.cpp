#include "ops/plain_attention.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <bit>
#include <cmath>

#include "ops/attention_weights.h"
#include "ops/dispatch.h"
#include "ops/matmul.h"

namespace finetune::ops::plain_attention {
namespace {

constexpr int64_t kLeastChunk = 32;

struct Sizes {
  int64_t causal_chunk;  // the most queries in one. It also meets its own keys, half of which are masked
  int64_t prefix_chunk;
  int64_t key_multiple;  // a chunk's keys are padded to it
  int64_t scores;        // that a chunk should not exceed
};

// A GPU pays for each launch and each new shape; a CPU for each score that is masked.
Sizes sizes_on(at::DeviceType device) {
  return device == at::kCUDA ? Sizes{768, 4096, 256, 32 << 20} : Sizes{64, 64, 8, 4 << 20};
}

// In a causal call, a chunk sees its own keys, and at most the longest row's before them.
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
      : rows_(rows),
        in_(in),
        style_(style),
        kv_heads_(in.k.size(1)),
        group_(in.q.size(1) / kv_heads_),
        chunks_(std::ssize(rows.spans) / 2 / rows.chunk),
        key_multiple_(sizes_on(in.q.device().type()).key_multiple) {}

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

  // `by_token` is [tokens, heads, width].
  void gather(const Tensor& by_token, const Tensor& chunked) const {
    pair_up(by_token, chunked,
            [](const Tensor& token_side, const Tensor& chunk_side) { chunk_side.copy_(token_side); });
  }
  Tensor scattered(const Tensor& chunked) const {
    Tensor by_token = at::empty({in_.q.size(0), in_.q.size(1), chunked.size(3)}, chunked.options());
    pair_up(by_token, chunked,
            [](const Tensor& token_side, const Tensor& chunk_side) { token_side.copy_(chunk_side); });
    return by_token;
  }

  // Calls body(chunk, its keys, its mask) for each chunk that sees any.
  template <typename Body>
  void for_each_chunk(Body body) const {
    const int64_t keys = in_.k.size(0);
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const RowRange queries{chunk * rows_.chunk, rows_.chunk};
      int64_t first = keys;
      int64_t end = 0;
      for (int64_t query = queries.first; query < queries.first + queries.count; ++query) {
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
  // Calls body with matching views of the two: for the whole chunks, and for the rest.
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
  int64_t kv_heads_;
  int64_t group_;
  int64_t chunks_;
  int64_t key_multiple_;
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
  return (most * (8 + (2 * setup.element_size))) + copies + twin_workspace_bytes(setup.device, most, 1);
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
  const Tensor wide_room = layout.take_scores(1, at::kFloat);
  const Tensor narrow_room = layout.take_scores(1, in.q.scalar_type());
  layout.gather(in.q, q);
  layout.for_each_chunk([&](int64_t chunk, RowRange keys, const ScoreMask& mask) {
    const Tensor scores = layout.scores_in(wide_room, 1, keys);
    const Tensor weights = layout.scores_in(narrow_room, 1, keys);
    matmul(q[chunk], some_keys(layout.half(kv, 0), keys).mT(), scores);
    attention_weights(flat_rows(scores), mask, flat_rows(weights), log_sum[chunk].view(-1));
    matmul(weights, some_keys(layout.half(kv, 1), keys), out[chunk]);
  });
  return {layout.scattered(out), layout.scattered(log_sum).squeeze(2)};
}

// Of its five matmuls, two pairs have the same shapes, and so are one launch each:
//   [scores; d_weights] = [q; d_out] [k; v]'      [dk; dv] += [d_scores; weights]' [q; d_out]      dq = d_scores k
Heads backward(const AttentionRows& rows, const Heads& in, const AttentionStyle& style, const Attended& result,
               const Tensor& d_out) {
  const Layout layout(rows, in, style);
  const Tensor q_and_d_out = layout.take_like_queries(2);
  const Tensor out = layout.take_like_queries();
  const Tensor dq = layout.take_like_queries();
  const Tensor log_sum = layout.take_log_sums(0);
  const Tensor kv = layout.keys_and_values();
  const Tensor d_kv = layout.take_like_keys(at::kFloat);
  const Tensor wide_room = layout.take_scores(2, at::kFloat);
  const Tensor narrow_room = layout.take_scores(2, in.q.scalar_type());
  layout.gather(in.q, layout.half(q_and_d_out, 0));
  layout.gather(d_out, layout.half(q_and_d_out, 1));
  layout.gather(result.out, out);
  layout.gather(result.log_sum.unsqueeze(2), log_sum);
  layout.for_each_chunk([&](int64_t chunk, RowRange keys, const ScoreMask& mask) {
    const Tensor wide = layout.scores_in(wide_room, 2, keys);
    const Tensor narrow = layout.scores_in(narrow_room, 2, keys);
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
