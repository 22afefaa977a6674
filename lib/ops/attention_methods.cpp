#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full.h>

#include "ops/attention.h"
#include "ops/dispatch.h"
#include "ops/streams.h"

namespace finetune::ops {
namespace {

std::optional<int64_t> window_of(const AttentionRows& rows, const AttentionStyle& style) {
  if (!rows.causal || style.window == 0 || style.window >= rows.longest_key) return std::nullopt;
  return style.window;
}

// repeat_heads gives each query head its own copy of k or v, and sum_heads is its gradient.
Tensor repeat_heads(const Tensor& kv, int64_t heads) {
  return kv.unsqueeze(2).expand({-1, -1, heads / kv.size(1), -1}).flatten(1, 2);
}
Tensor sum_heads(const Tensor& gradient, int64_t kv_heads) { return gradient.unflatten(1, {kv_heads, -1}).sum(2); }

kernels::Matrix flat_matrix(const Tensor& by_head) { return matrix(by_head.view({by_head.size(0), -1})); }

simd::Attention cpu_call(const AttentionRows& rows, const Heads& in, const AttentionStyle& style, const Attended& to) {
  ensure(to.log_sum.is_contiguous(), "log-sum-exps are contiguous");
  return {flat_matrix(in.q),
          flat_matrix(in.k),
          flat_matrix(in.v),
          flat_matrix(to.out),
          raw(to.log_sum),
          rows.count,
          raw(rows.query_offsets),
          raw(rows.key_offsets),
          rows.spans.data(),
          in.q.size(2),
          style.window,
          static_cast<float>(style.scale),
          static_cast<float>(style.soft_cap)};
}

Attended cpu(const AttentionRows& rows, const Heads& in, const AttentionStyle& style) {
  Attended result{at::empty(in.q.sizes(), in.q.options()), at::empty({in.q.size(0), in.q.size(1)}, at::kFloat)};
  simd::cpu().attend(cpu_call(rows, in, style, result));
  return result;
}

Heads cpu_backward(const AttentionBackward& call) {
  const auto& [q, k, v] = call.in;
  Heads gradients{at::empty(q.sizes(), at::kFloat), at::empty(k.sizes(), at::kFloat), at::empty(v.sizes(), at::kFloat)};
  const Tensor by_head = at::empty({k.size(0), 2 * q.size(1), q.size(2)}, at::kFloat);
  simd::cpu().attend_backward(cpu_call(call.rows, call.in, call.style, call.result),
                              {flat_matrix(call.d_out), flat_matrix(gradients.q), flat_matrix(gradients.k),
                               flat_matrix(gradients.v), flat_matrix(by_head)});
  return gradients;
}

// Flash attention's window is a count of keys to the left, and one to the right.
auto flash_window(const AttentionRows& rows, const AttentionStyle& style) {
  using Sides = std::array<std::optional<int64_t>, 2>;
  return window_of(rows, style) ? Sides{style.window - 1, 0} : Sides{};
}

// With one query a row, flash attention would take its decoding path, whose log-sum-exp has another layout.
int64_t flash_longest_query(const AttentionRows& rows) { return std::max<int64_t>(rows.longest_query, 2); }

Attended flash(AttentionRows& rows, const Heads& in, const AttentionStyle& style) {
  const auto [left, right] = flash_window(rows, style);
  const auto [out, log_sum, state, unused, debug] =
      at::_flash_attention_forward(in.q, in.k, in.v, rows.query_offsets, rows.key_offsets, flash_longest_query(rows),
                                   rows.longest_key, 0, rows.causal, false, style.scale, left, right);
  rows.random_state = {state, unused};
  return {out, log_sum.t()};
}

Heads flash_backward(const AttentionBackward& call) {
  const auto& [rows, in, style, result, d_out] = call;
  const auto [left, right] = flash_window(rows, style);
  const auto [dq, dk, dv] = at::_flash_attention_backward(
      d_out, in.q, in.k, in.v, result.out.contiguous(), result.log_sum.t().contiguous(), rows.query_offsets,
      rows.key_offsets, flash_longest_query(rows), rows.longest_key, 0, rows.causal, rows.random_state.first,
      rows.random_state.second, style.scale, left, right);
  return {dq, dk, dv};
}

// LibTorch's mask type 1 is causal, aligned to the first key.
int64_t efficient_mask(const AttentionRows& rows) { return rows.causal ? 1 : 0; }

Attended efficient(AttentionRows& rows, const Heads& in, const AttentionStyle& style) {
  const int64_t heads = in.q.size(1);
  const auto [out, log_sum, seed, offset, longest_query, longest_key] = at::_efficient_attention_forward(
      in.q.unsqueeze(0), repeat_heads(in.k, heads).unsqueeze(0), repeat_heads(in.v, heads).unsqueeze(0), std::nullopt,
      rows.query_offsets, rows.key_offsets, rows.longest_query, rows.longest_key, 0, efficient_mask(rows),
      /*compute_log_sumexp=*/true, style.scale, std::nullopt, window_of(rows, style));
  rows.random_state = {seed, offset};
  return {out.squeeze(0), log_sum.transpose(1, 2).flatten(0, 1).index_select(0, rows.padded_positions)};
}

Heads efficient_backward(const AttentionBackward& call) {
  const auto& [rows, in, style, result, d_out] = call;
  const int64_t heads = in.q.size(1);
  const Tensor log_sum =
      at::full({rows.count * round_up(rows.longest_query, 32), heads}, INFINITY, result.log_sum.options())
          .index_copy_(0, rows.padded_positions, result.log_sum);
  const auto [dq, dk, dv, d_bias] = at::_efficient_attention_backward(
      d_out.unsqueeze(0), in.q.unsqueeze(0), repeat_heads(in.k, heads).unsqueeze(0),
      repeat_heads(in.v, heads).unsqueeze(0), std::nullopt, result.out.contiguous().unsqueeze(0), rows.query_offsets,
      rows.key_offsets, rows.longest_query, rows.longest_key,
      log_sum.view({rows.count, -1, heads}).transpose(1, 2).contiguous(), 0, rows.random_state.first,
      rows.random_state.second, efficient_mask(rows), false, style.scale, std::nullopt, window_of(rows, style));
  return {dq.squeeze(0), sum_heads(dk.squeeze(0), in.k.size(1)), sum_heads(dv.squeeze(0), in.k.size(1))};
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

Heads cudnn_backward(const AttentionBackward& call) {
  const auto& [rows, in, style, result, d_out] = call;
  const Tensor q = to_cudnn_layout(in.q, rows);
  const auto [dq, dk, dv] = at::_scaled_dot_product_cudnn_attention_backward(
      to_cudnn_layout(d_out, rows), q, to_cudnn_layout(in.k, rows), to_cudnn_layout(in.v, rows),
      to_cudnn_layout(result.out, rows).transpose(1, 2).contiguous().transpose(1, 2),
      to_cudnn_layout(result.log_sum.unsqueeze(2), rows).contiguous(), rows.cudnn_random_state.first,
      rows.cudnn_random_state.second, {}, {}, {}, q.size(2), q.size(2), 0, /*is_causal=*/true, style.scale);
  return {from_cudnn_layout(dq, rows), from_cudnn_layout(dk, rows), from_cudnn_layout(dv, rows)};
}

}  // namespace

const char* name_of(AttentionMethod method) {
  constexpr std::array kNames = {"plain", "CPU", "flash", "memory-efficient"};
  return kNames.at(static_cast<size_t>(method));
}

AttentionRows::AttentionRows(const AttentionSetup& setup, const Sizes& sizes, at::Device device)
    : method(setup.method),
      causal(sizes.keys.empty()),
      count(std::ssize(sizes.queries)),
      longest_query(std::ranges::max(sizes.queries)),
      longest_key(causal ? longest_query : std::ranges::max(sizes.keys)) {
  std::vector<int64_t> queries = {0};
  std::vector<int64_t> keys = {0};
  std::vector<int64_t> positions;
  const bool has_spans = method == AttentionMethod::Plain || method == AttentionMethod::Cpu;
  for (int64_t row = 0; row < count; ++row) {
    const int64_t row_keys = causal ? sizes.queries[row] : sizes.keys[row];
    for (int64_t i = 0; i < sizes.queries[row]; ++i) {
      if (method == AttentionMethod::Efficient) positions.push_back((row * round_up(longest_query, 32)) + i);
      const int64_t unseen = sizes.unseen.empty() ? 0 : sizes.unseen[queries.back() + i];
      if (has_spans) spans.insert(spans.end(), {keys.back() + unseen, keys.back() + (causal ? i : row_keys - 1)});
    }
    queries.push_back(queries.back() + sizes.queries[row]);
    keys.push_back(keys.back() + row_keys);
  }
  if (method == AttentionMethod::Plain) {
    if (!causal) longest_key = keys.back();
    chunk = plain_attention::chunk_for(setup, causal, queries.back(), longest_key);
    while (std::ssize(spans) % (2 * chunk) != 0) spans.insert(spans.end(), {1, 0});  // an empty span
    spans_on_device = upload(spans, device).view({-1, 2});
    return;
  }
  query_offsets = upload(queries, device, at::kInt);
  key_offsets = causal ? query_offsets : upload(keys, device, at::kInt);
  if (method == AttentionMethod::Efficient) padded_positions = upload(positions, device);
}

Attended attend(AttentionRows& rows, const Heads& heads, const AttentionStyle& style) {
  const bool by_cudnn = rows.cudnn && !window_of(rows, style);
  if (!by_cudnn && rows.method == AttentionMethod::Plain) return plain_attention::forward(rows, heads, style);
  const ProfiledOp profiled("{} attention", by_cudnn ? "cuDNN" : name_of(rows.method));
  if (by_cudnn) return cudnn(rows, heads, style);
  if (rows.method == AttentionMethod::Flash) return flash(rows, heads, style);
  return rows.method == AttentionMethod::Efficient ? efficient(rows, heads, style) : cpu(rows, heads, style);
}

Heads attend_backward(const AttentionBackward& call) {
  const AttentionMethod method = call.rows.method;
  const bool by_cudnn = call.rows.cudnn && !window_of(call.rows, call.style);
  if (!by_cudnn && method == AttentionMethod::Plain) return plain_attention::backward(call);
  const ProfiledOp profiled("{} attention's gradient", by_cudnn ? "cuDNN" : name_of(method));
  if (by_cudnn) return cudnn_backward(call);
  if (method == AttentionMethod::Flash) return flash_backward(call);
  return method == AttentionMethod::Efficient ? efficient_backward(call) : cpu_backward(call);
}

// Backward passes need the most memory. The terms follow the sources of LibTorch 2.11 and of cuDNN's front end.
int64_t call_bytes(const AttentionSetup& setup, const CallSize& size) {
  const int64_t stored = setup.element_size;
  const int64_t q = setup.query_width();
  const int64_t kv = 2 * setup.kv_width();
  const int64_t statistics = 16 * setup.heads;  // for each query, padded or not: log-sum-exps in two layouts, and dots

  // In float32: the gradients, and each query head's share of dk and dv.
  if (setup.method == AttentionMethod::Cpu) return 4 * size.tokens * ((3 * q) + kv);
  if (setup.method == AttentionMethod::Plain) {
    // q, d_out, out and dq in chunks; dq by token; k and v; and the float32 sums of dk and dv.
    return (size.tokens + plain_attention::most_padding(setup, size.tokens)) *
           ((5 * stored * q) + ((stored + 4) * kv) + statistics);
  }
  if (setup.method == AttentionMethod::Efficient) {
    // out; k and v for every query head; three gradients; the sums of two; and three float32 tensors for d_out . out.
    const int64_t by_token = size.tokens * ((((6 * stored) + 12) * q) + (stored * kv));
    // The float32 tiles of dq grow with the rows times the longest row. The tiles of dk and dv take as much as 256 more
    // tokens for each row and head, and for each of up to 200 splits of the keys.
    const int64_t tile_width = 4 * round_up(setup.head_size, 128);
    const int64_t padded = size.rows * (round_up(size.longest, 128) + 256);
    return by_token + (padded * ((setup.heads * tile_width) + statistics)) + (200 * 256 * tile_width);
  }
  // Flash: out; dq; dk and dv for every query head, and their sums; dq in float32, with 128 more tokens for each row.
  // In deterministic mode, about one more float32 dq for each multiprocessor.
  const int64_t sum_width = 4 * round_up(setup.head_size, setup.head_size > 128 ? 64 : 32);
  const int64_t sums = ((setup.heads + (setup.deterministic ? 200 : 0)) * sum_width) + statistics;
  const int64_t flash = (size.tokens * stored * ((4 * q) + kv)) + ((size.tokens + (128 * size.rows)) * sums);
  // cuDNN: padded copies of five inputs; three gradients; and in its workspace, dq in float32, and dk and dv for every
  // query head. Several rows are not padded, and only `out` is copied.
  const int64_t padded = size.rows == 1 ? round_up(size.tokens, kCudnnRowMultiple) : size.tokens;
  const int64_t copies = size.rows == 1 ? (3 * q) + kv : q;
  const int64_t cudnn = padded * ((stored * (copies + (3 * q) + kv)) + (4 * q) + statistics);
  return std::max(flash, setup.cudnn ? cudnn : 0);
}

}  // namespace finetune::ops
