#include "ops/attention_methods.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>

#include "ops/memory.h"

namespace finetune::ops {
namespace {

// What a backward pass is given.
struct Backward {
  const AttentionRows& rows;
  const Heads& in;
  const AttentionStyle& style;
  const Attended& result;
  const Tensor& d_out;
};

std::optional<int64_t> window_of(const AttentionRows& rows, const AttentionStyle& style) {
  if (style.window == 0 || style.window >= rows.longest_key) return std::nullopt;
  return style.window;
}

// bool [queries, keys]: what the queries that start at position `first` may not see.
Tensor hidden_keys(int64_t first, int64_t queries, int64_t keys, int64_t window, at::Device device) {
  const Tensor seen = at::ones({queries, keys}, at::device(device).dtype(at::kBool)).tril_(first);
  return (window > 0 ? seen.triu_(first - window + 1) : seen).logical_not_();
}

// Gives each query head its own copy of k or v; and the gradient of that.
Tensor repeat_heads(const Tensor& kv, int64_t heads) {
  return kv.unsqueeze(2).expand({-1, -1, heads / kv.size(1), -1}).flatten(1, 2);
}
Tensor sum_heads(const Tensor& gradient, int64_t kv_heads) { return gradient.unflatten(1, {kv_heads, -1}).sum(2); }

// float32 [heads, tokens, ...]
Tensor head_major(const Tensor& x) { return x.to(at::kFloat).transpose(0, 1); }

// Calls body(queries, scores, slope) for each chunk of one row's queries. Scores are [heads, queries, keys], and
// `slope` is the derivative of the soft cap, if there is one.
template <typename Body>
void for_plain_scores(const Heads& in, const Tensor& keys, const AttentionStyle& style, Body body) {
  const int64_t length = keys.size(1);
  for_chunks(in.q.size(0), std::max<int64_t>(kPlainScores / (in.q.size(1) * length), 1), [&](RowRange queries) {
    const Tensor scores = head_major(queries(in.q)).bmm(keys.transpose(1, 2)).mul_(style.scale);
    Tensor slope;
    if (style.soft_cap > 0) {
      slope = 1 - scores.div_(style.soft_cap).tanh_().square();
      scores.mul_(style.soft_cap);
    }
    const int64_t first = length - in.q.size(0) + queries.first;
    body(queries,
         scores.masked_fill_(hidden_keys(first, queries.count, length, style.window, keys.device()), -INFINITY), slope);
  });
}

Attended plain(const Heads& in, const AttentionStyle& style) {
  const int64_t heads = in.q.size(1);
  const Tensor values = head_major(repeat_heads(in.v, heads));
  const Attended result{at::empty(in.q.sizes(), values.options()), at::empty({in.q.size(0), heads}, values.options())};
  for_plain_scores(in, head_major(repeat_heads(in.k, heads)), style,
                   [&](RowRange queries, const Tensor& scores, const Tensor& /*slope*/) {
                     queries(result.log_sum).copy_(scores.logsumexp(2).t());
                     queries(result.out).copy_(scores.softmax(2).bmm(values).transpose(0, 1));
                   });
  return result;
}

Heads plain_backward(const Backward& call) {
  const int64_t heads = call.in.q.size(1);
  const Tensor keys = head_major(repeat_heads(call.in.k, heads));
  const Tensor values = head_major(repeat_heads(call.in.v, heads));
  const Tensor dq = at::empty(call.in.q.sizes(), keys.options());
  const Tensor dk = at::zeros(keys.sizes(), keys.options());
  const Tensor dv = at::zeros(keys.sizes(), keys.options());
  for_plain_scores(call.in, keys, call.style, [&](RowRange queries, const Tensor& scores, const Tensor& slope) {
    const Tensor weights = scores.softmax(2);
    const Tensor d_out = head_major(queries(call.d_out));
    const Tensor d_scores = d_out.bmm(values.transpose(1, 2));
    d_scores.sub_((d_scores * weights).sum(2, /*keepdim=*/true)).mul_(weights).mul_(call.style.scale);
    if (slope.defined()) d_scores.mul_(slope);
    queries(dq).copy_(d_scores.bmm(keys).transpose(0, 1));
    dk.baddbmm_(d_scores.transpose(1, 2), head_major(queries(call.in.q)));
    dv.baddbmm_(weights.transpose(1, 2), d_out);
  });
  return {dq, sum_heads(dk.transpose(0, 1), call.in.k.size(1)), sum_heads(dv.transpose(0, 1), call.in.k.size(1))};
}

// The CPU kernel's own causal mask knows no prefix and no window.
std::optional<Tensor> cpu_mask(const AttentionRows& rows, const AttentionStyle& style) {
  const int64_t prefix = rows.longest_key - rows.longest_query;
  if (prefix == 0 && !window_of(rows, style)) return std::nullopt;
  return at::zeros({rows.longest_query, rows.longest_key})
      .masked_fill_(hidden_keys(prefix, rows.longest_query, rows.longest_key, style.window, at::kCPU), -INFINITY);
}

Tensor to_cpu_layout(const Tensor& x) { return head_major(x).unsqueeze(0); }
Tensor from_cpu_layout(const Tensor& x) { return x.squeeze(0).transpose(0, 1); }

Attended cpu(const AttentionRows& rows, const Heads& in, const AttentionStyle& style) {
  const auto mask = cpu_mask(rows, style);
  const auto [out, log_sum] = at::_scaled_dot_product_flash_attention_for_cpu(
      to_cpu_layout(in.q), to_cpu_layout(in.k), to_cpu_layout(in.v), 0, /*is_causal=*/!mask, mask, style.scale);
  return {from_cpu_layout(out), from_cpu_layout(log_sum)};
}

Heads cpu_backward(const Backward& call) {
  const auto mask = cpu_mask(call.rows, call.style);
  const auto [dq, dk, dv] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      to_cpu_layout(call.d_out), to_cpu_layout(call.in.q), to_cpu_layout(call.in.k), to_cpu_layout(call.in.v),
      to_cpu_layout(call.result.out), to_cpu_layout(call.result.log_sum), 0, /*is_causal=*/!mask, mask,
      call.style.scale);
  return {from_cpu_layout(dq), from_cpu_layout(dk), from_cpu_layout(dv)};
}

// Flash attention aligns its causal mask to the last key, and counts a window in keys to the left and right.
std::pair<std::optional<int64_t>, std::optional<int64_t>> flash_window(const AttentionRows& rows,
                                                                       const AttentionStyle& style) {
  if (!window_of(rows, style)) return {};
  return {style.window - 1, 0};
}

// With one query a row it would take its route for decoding, whose log-sum-exp has another layout.
int64_t flash_longest_query(const AttentionRows& rows) { return std::max<int64_t>(rows.longest_query, 2); }

Attended flash(AttentionRows& rows, const Heads& in, const AttentionStyle& style) {
  const auto [left, right] = flash_window(rows, style);
  const auto [out, log_sum, state, unused, debug] =
      at::_flash_attention_forward(in.q, in.k, in.v, rows.query_offsets, rows.key_offsets, flash_longest_query(rows),
                                   rows.longest_key, 0, /*is_causal=*/true, false, style.scale, left, right);
  rows.random_state = {state, unused};
  return {out, log_sum.t()};
}

Heads flash_backward(const Backward& call) {
  const AttentionRows& rows = call.rows;
  const auto [left, right] = flash_window(rows, call.style);
  const auto [dq, dk, dv] = at::_flash_attention_backward(
      call.d_out.contiguous(), call.in.q, call.in.k, call.in.v, call.result.out.contiguous(),
      call.result.log_sum.t().contiguous(), rows.query_offsets, rows.key_offsets, flash_longest_query(rows),
      rows.longest_key, 0, /*is_causal=*/true, rows.random_state.first, rows.random_state.second, call.style.scale,
      left, right);
  return {dq, dk, dv};
}

// Mask types: 1 is causal from the first key, and 2 from the last.
int64_t efficient_mask(const AttentionRows& rows) { return rows.longest_key == rows.longest_query ? 1 : 2; }

Attended efficient(AttentionRows& rows, const Heads& in, const AttentionStyle& style) {
  const int64_t heads = in.q.size(1);
  const auto [out, log_sum, seed, offset, longest_query, longest_key] = at::_efficient_attention_forward(
      in.q.unsqueeze(0), repeat_heads(in.k, heads).unsqueeze(0), repeat_heads(in.v, heads).unsqueeze(0), std::nullopt,
      rows.query_offsets, rows.key_offsets, rows.longest_query, rows.longest_key, 0, efficient_mask(rows),
      /*compute_log_sumexp=*/true, style.scale, std::nullopt, window_of(rows, style));
  rows.random_state = {seed, offset};
  return {out.squeeze(0), log_sum.transpose(1, 2).flatten(0, 1).index_select(0, rows.padded_positions)};
}

Heads efficient_backward(const Backward& call) {
  const AttentionRows& rows = call.rows;
  const int64_t heads = call.in.q.size(1);
  const Tensor log_sum =
      at::full({rows.count * round_up(rows.longest_query, 32), heads}, INFINITY, call.result.log_sum.options())
          .index_copy_(0, rows.padded_positions, call.result.log_sum);
  const auto [dq, dk, dv, d_bias] = at::_efficient_attention_backward(
      call.d_out.contiguous().unsqueeze(0), call.in.q.unsqueeze(0), repeat_heads(call.in.k, heads).unsqueeze(0),
      repeat_heads(call.in.v, heads).unsqueeze(0), std::nullopt, call.result.out.contiguous().unsqueeze(0),
      rows.query_offsets, rows.key_offsets, rows.longest_query, rows.longest_key,
      log_sum.view({rows.count, -1, heads}).transpose(1, 2).contiguous(), 0, rows.random_state.first,
      rows.random_state.second, efficient_mask(rows), false, call.style.scale, std::nullopt,
      window_of(rows, call.style));
  return {dq.squeeze(0), sum_heads(dk.squeeze(0), call.in.k.size(1)), sum_heads(dv.squeeze(0), call.in.k.size(1))};
}

// [rows, heads, length, size]. Padding after a causal row changes nothing in it.
Tensor to_cudnn_layout(const Tensor& x, const AttentionRows& rows) {
  const int64_t padding = rows.count == 1 ? round_up(x.size(0), kCudnnRowMultiple) - x.size(0) : 0;
  const Tensor padded = padding > 0 ? at::constant_pad_nd(x, {0, 0, 0, 0, 0, padding}) : x;
  return padded.unflatten(0, {rows.count, -1}).transpose(1, 2);
}

Tensor from_cudnn_layout(const Tensor& x, const AttentionRows& rows) {
  return x.transpose(1, 2).narrow(1, 0, rows.longest_query).flatten(0, 1);
}

Attended cudnn(AttentionRows& rows, const Heads& in, const AttentionStyle& style) {
  const auto result = at::_scaled_dot_product_cudnn_attention(
      to_cudnn_layout(in.q, rows), to_cudnn_layout(in.k, rows), to_cudnn_layout(in.v, rows), std::nullopt,
      /*compute_log_sumexp=*/true, 0, /*is_causal=*/true, false, style.scale);
  rows.cudnn_random_state = {std::get<6>(result), std::get<7>(result)};
  return {from_cudnn_layout(std::get<0>(result), rows), from_cudnn_layout(std::get<1>(result), rows).flatten(1)};
}

Heads cudnn_backward(const Backward& call) {
  const AttentionRows& rows = call.rows;
  const Tensor q = to_cudnn_layout(call.in.q, rows);
  const auto [dq, dk, dv] = at::_scaled_dot_product_cudnn_attention_backward(
      to_cudnn_layout(call.d_out.contiguous(), rows), q, to_cudnn_layout(call.in.k, rows),
      to_cudnn_layout(call.in.v, rows), to_cudnn_layout(call.result.out.contiguous(), rows),
      to_cudnn_layout(call.result.log_sum.unsqueeze(2), rows).contiguous(), rows.cudnn_random_state.first,
      rows.cudnn_random_state.second, {}, {}, {}, q.size(2), q.size(2), 0, /*is_causal=*/true, call.style.scale);
  return {from_cudnn_layout(dq, rows), from_cudnn_layout(dk, rows), from_cudnn_layout(dv, rows)};
}

}  // namespace

AttentionRows::AttentionRows(AttentionMethod method, int64_t prefix, std::span<const int64_t> lengths,
                             at::Device device)
    : method(method),
      count(std::ssize(lengths)),
      longest_query(std::ranges::max(lengths)),
      longest_key(prefix + longest_query) {
  if (method == AttentionMethod::Plain || method == AttentionMethod::Cpu) return;
  std::vector<int64_t> queries = {0};
  std::vector<int64_t> keys = {0};
  std::vector<int64_t> positions;
  for (int64_t row = 0; row < count; ++row) {
    queries.push_back(queries.back() + lengths[row]);
    keys.push_back(keys.back() + prefix + lengths[row]);
    for (int64_t i = 0; i < lengths[row]; ++i) positions.push_back((row * round_up(longest_query, 32)) + i);
  }
  query_offsets = upload(queries, device, at::kInt);
  key_offsets = upload(keys, device, at::kInt);
  if (method == AttentionMethod::Efficient) padded_positions = upload(positions, device);
}

Attended attend(AttentionRows& rows, const Heads& heads, const AttentionStyle& style) {
  if (rows.cudnn && !window_of(rows, style)) return cudnn(rows, heads, style);
  if (rows.method == AttentionMethod::Flash) return flash(rows, heads, style);
  if (rows.method == AttentionMethod::Efficient) return efficient(rows, heads, style);
  return rows.method == AttentionMethod::Cpu ? cpu(rows, heads, style) : plain(heads, style);
}

Heads attend_backward(const AttentionRows& rows, const Heads& heads, const AttentionStyle& style,
                      const Attended& result, const Tensor& d_out) {
  const Backward call{rows, heads, style, result, d_out};
  if (rows.cudnn && !window_of(rows, style)) return cudnn_backward(call);
  if (rows.method == AttentionMethod::Flash) return flash_backward(call);
  if (rows.method == AttentionMethod::Efficient) return efficient_backward(call);
  return rows.method == AttentionMethod::Cpu ? cpu_backward(call) : plain_backward(call);
}

}  // namespace finetune::ops
