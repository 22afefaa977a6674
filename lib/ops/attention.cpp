#include "ops/attention.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "ops/attention_weights.h"
#include "ops/plain_attention.h"

namespace finetune::ops {
namespace {

constexpr int64_t kMostBatchTokens = 16384;
constexpr int64_t kLongRow = 4096;
constexpr int64_t kShortestCudnnRow = 256;
constexpr size_t kMostEqualShapes = 16;
constexpr int64_t kMostPrefixCopies = 8;

// The plain method's launches are worth more than the memory for a whole pass.
int64_t most_batch_tokens(const AttentionSetup& setup, int64_t budget) {
  return setup.method == AttentionMethod::Plain && setup.device == at::kCUDA ? budget
                                                                             : std::min(budget, kMostBatchTokens);
}

// What a batch of several rows may allocate: enough for a whole pass of rows that are neither tiny nor very unequal.
int64_t most_batch_bytes(const AttentionSetup& setup, int64_t budget) {
  const int64_t tokens = most_batch_tokens(setup, budget);
  const int64_t rows = std::clamp<int64_t>(tokens / 64, 1, 64);
  return call_bytes(setup, {rows, tokens, 2 * tokens / rows});
}

bool all_equal(std::span<const int64_t> lengths) {
  return std::ranges::count(lengths, lengths[0]) == std::ssize(lengths);
}

// cuDNN is the fastest, but builds a plan for each new shape. Long rows are padded to a few lengths,
// and equal rows get it only while their shapes stay few.
bool suits_cudnn(std::span<const int64_t> lengths, bool equal_pass) {
  static std::set<std::pair<size_t, int64_t>> shapes;
  if (lengths.size() == 1 && lengths[0] >= kLongRow) return true;
  if (!equal_pass || lengths[0] < kShortestCudnnRow) return false;
  const std::pair shape{lengths.size(), lengths[0]};
  if (shapes.size() < kMostEqualShapes) shapes.insert(shape);
  return shapes.contains(shape);
}

// How many of the first rows make a batch.
size_t count_batch(const AttentionSetup& setup, std::span<const int64_t> lengths, int64_t budget, bool equal_pass) {
  const auto stands_alone = [&](int64_t length) {
    return setup.method == AttentionMethod::Cpu || (setup.cudnn && length >= kLongRow && !equal_pass);
  };
  const int64_t most_bytes = most_batch_bytes(setup, budget);
  CallSize size{1, lengths[0], lengths[0]};
  for (const int64_t length : lengths.subspan(1)) {
    const CallSize grown{size.rows + 1, size.tokens + length, std::max(size.longest, length)};
    if (stands_alone(grown.longest) || grown.tokens > most_batch_tokens(setup, budget) ||
        call_bytes(setup, grown) > most_bytes)
      break;
    size = grown;
  }
  return size.rows;
}

AttentionSetup plain(AttentionSetup setup) {
  setup.method = AttentionMethod::Plain;
  setup.cudnn = false;
  return setup;
}

// A library's backward pass has a block for each head and each 64 or 128 keys of a row, so a short prefix would leave
// most of the GPU idle. Its queries are cut into equal pieces, each with a copy of it.
std::vector<int64_t> pieces_for_prefix(int64_t tokens, int64_t prefix) {
  const int64_t count =
      std::clamp<int64_t>(std::min(tokens / std::max<int64_t>(prefix, 128), 1024 / prefix), 1, kMostPrefixCopies);
  std::vector<int64_t> pieces;
  for (int64_t piece = 0; piece < count; ++piece) pieces.push_back((tokens + piece) / count);
  return pieces;
}

}  // namespace

Attention::Attention(const AttentionSetup& setup, int64_t prefix, std::span<const int64_t> lengths, int64_t budget,
                     at::Device device)
    : setup_(setup), prefix_(prefix), device_(device) {
  if (device.is_meta() || lengths.empty()) return;
  std::vector<int64_t> all(lengths.begin(), lengths.end());
  if (prefix > 0) all.insert(all.begin(), prefix);
  const bool equal_pass = all_equal(all);
  int64_t first_token = 0;
  for (std::span<const int64_t> rest = all; !rest.empty();) {
    const std::span<const int64_t> rows = rest.first(count_batch(setup, rest, budget, equal_pass));
    const RowRange tokens{first_token, std::accumulate(rows.begin(), rows.end(), int64_t{0})};
    Batch& batch = batches_.emplace_back(Batch{tokens, AttentionRows(setup, 0, rows, device)});
    batch.own.cudnn = setup.cudnn && suits_cudnn(rows, equal_pass);
    if (prefix > 0) {
      const int64_t skipped = first_token == 0 ? prefix : 0;
      batch.followers = {first_token + skipped, tokens.count - skipped};
      batch.lengths.assign(rows.begin() + (skipped > 0 ? 1 : 0), rows.end());
    }
    first_token += tokens.count;
    rest = rest.subspan(rows.size());
  }
}

// Under a window each query sees another part of the prefix, which only the plain method can express.
AttentionRows& Attention::rows_to_prefix(Batch& batch, const AttentionStyle& style) const {
  const bool cut = style.window > 0 && style.window < prefix_ + std::ranges::max(batch.lengths);
  if (cut || setup_.method == AttentionMethod::Plain) {
    return batch.to_window ? *batch.to_window : batch.to_window.emplace(plain(setup_), prefix_, batch.lengths, device_);
  }
  if (batch.to_prefix) return *batch.to_prefix;
  const bool one_row = setup_.method == AttentionMethod::Cpu;
  return batch.to_prefix.emplace(setup_, prefix_,
                                 one_row ? batch.lengths : pieces_for_prefix(batch.followers.count, prefix_), device_);
}

Heads Attention::heads_of(const Tensor& qkv, RowRange tokens) const {
  const auto parts = tokens(qkv).split_with_sizes({setup_.query_width(), setup_.kv_width(), setup_.kv_width()}, 1);
  return {by_head(parts[0]), by_head(parts[1]), by_head(parts[2])};
}

Heads Attention::heads_to_prefix(const Tensor& qkv, const Batch& batch, const AttentionRows& rows) const {
  Tensor kv = qkv.narrow(0, 0, prefix_).slice(1, setup_.query_width());
  if (rows.method != AttentionMethod::Plain && rows.count > 1) kv = kv.repeat({rows.count, 1});
  return {heads_of(qkv, batch.followers).q, by_head(kv.slice(1, 0, setup_.kv_width())),
          by_head(kv.slice(1, setup_.kv_width()))};
}

void Attention::forward(const Tensor& qkv, const AttentionStyle& style, const Tensor& out, const Tensor& log_sum) {
  for (Batch& batch : batches_) {
    {
      const Attended own = attend(batch.own, heads_of(qkv, batch.tokens), style);
      by_head(batch.tokens(out)).copy_(own.out);
      batch.tokens(log_sum).copy_(own.log_sum);
    }
    if (batch.lengths.empty()) continue;
    AttentionRows& rows = rows_to_prefix(batch, style);
    const Attended other = attend(rows, heads_to_prefix(qkv, batch, rows), style);
    merge_attention({other.out.flatten(1).to(out.scalar_type()), other.log_sum.contiguous()},
                    {batch.followers(out), batch.followers(log_sum)});
  }
}

void Attention::backward(const Tensor& d_out, const Tensor& qkv, const Tensor& out, const Tensor& log_sum,
                         const AttentionStyle& style, const Tensor& d_qkv) {
  if (batches_.empty()) return;
  // The rows' gradients of the prefix's k and v are summed in float32.
  const Tensor d_prefix = at::zeros({2, prefix_, setup_.kv_heads, setup_.head_size}, log_sum.options());
  for (Batch& batch : batches_) {
    const auto gradients = [&](const AttentionRows& rows, const Heads& heads, RowRange tokens) {
      return attend_backward(rows, heads, style, {by_head(tokens(out)), tokens(log_sum)}, by_head(tokens(d_out)));
    };
    {
      const Heads own = gradients(batch.own, heads_of(qkv, batch.tokens), batch.tokens);
      const Heads target = heads_of(d_qkv, batch.tokens);
      target.q.copy_(own.q);
      target.k.copy_(own.k);
      target.v.copy_(own.v);
    }
    if (batch.lengths.empty()) continue;
    const AttentionRows& rows = rows_to_prefix(batch, style);
    const Heads other = gradients(rows, heads_to_prefix(qkv, batch, rows), batch.followers);
    const auto over_copies = [&](const Tensor& gradient) {
      return gradient.size(0) == prefix_ ? gradient : gradient.unflatten(0, {-1, prefix_}).sum(0, false, at::kFloat);
    };
    heads_of(d_qkv, batch.followers).q.add_(other.q);
    d_prefix[0].add_(over_copies(other.k));
    d_prefix[1].add_(over_copies(other.v));
  }
  if (prefix_ == 0) return;
  const Heads target = heads_of(d_qkv, {0, prefix_});
  target.k.add_(d_prefix[0]);
  target.v.add_(d_prefix[1]);
}

int64_t Attention::workspace_bytes(const AttentionSetup& setup, const Workload& workload) {
  const int64_t row = workload.longest_row;
  const bool one_row = setup.method == AttentionMethod::Cpu;
  const int64_t tokens = one_row ? row : std::max(most_batch_tokens(setup, workload.budget), row);
  int64_t most = std::max(call_bytes(setup, {1, row, row}), one_row ? 0 : most_batch_bytes(setup, workload.budget));
  if (one_row && workload.windowed) most += 5 * row * row;  // its mask
  if (!one_row && workload.longest_prefix > 0)
    most += call_bytes(setup, {kMostPrefixCopies, 256, 128});  // its copies, and their padding
  const auto plain_bytes = [&](bool causal, int64_t keys) {
    return call_bytes(plain(setup), {1, tokens, row}) + plain_attention::scores_bytes(setup, causal, tokens, keys);
  };
  const bool is_plain = setup.method == AttentionMethod::Plain;
  if (is_plain) most = std::max(most, plain_bytes(true, row));
  if (workload.longest_prefix > 0 && (is_plain || workload.windowed))
    most = std::max(most, plain_bytes(false, workload.longest_prefix));
  return most + (4 * workload.longest_prefix * 3 * setup.kv_width());
}

}  // namespace finetune::ops
