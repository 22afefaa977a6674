#include "ops/attention.h"

#include <ATen/Parallel.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <set>

#include "ops/memory.h"

namespace finetune::ops {
namespace {

constexpr int64_t kRowPadding = 128;  // flash attention pads each row's workspace by this many tokens
constexpr int64_t kMostBatchTokens = 16384;
constexpr int64_t kLongRow = 4096;
constexpr int64_t kShortestCudnnRow = 256;
constexpr size_t kMostEqualShapes = 16;

bool takes_one_row(AttentionMethod method) {
  return method == AttentionMethod::Plain || method == AttentionMethod::Cpu;
}

// A batch's rows, each counted with its prefix and padding, fit in this.
int64_t batch_capacity(int64_t budget) { return std::min(budget, kMostBatchTokens) * 5 / 4; }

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

}  // namespace

Attention::Attention(const AttentionSetup& setup, int64_t prefix, std::span<const int64_t> lengths, int64_t budget,
                     at::Device device)
    : setup_(setup), prefix_(prefix), device_(device) {
  if (device.is_meta()) return;
  if (prefix > 0) add_batch(0, 0, {&prefix, 1}, false);
  const bool equal_pass = all_equal(lengths);
  const auto stands_alone = [&](int64_t length) {
    return takes_one_row(setup.method) || (setup.cudnn && length >= kLongRow && !equal_pass);
  };
  int64_t first_token = prefix;
  while (!lengths.empty()) {
    size_t count = 1;
    for (int64_t size = prefix + lengths[0] + kRowPadding; count < lengths.size(); ++count) {
      size += prefix + lengths[count] + kRowPadding;
      if (size > batch_capacity(budget) || stands_alone(lengths[0]) || stands_alone(lengths[count])) break;
    }
    add_batch(first_token, prefix, lengths.first(count), equal_pass);
    first_token += batches_.back().tokens.count;
    lengths = lengths.subspan(count);
  }
}

void Attention::add_batch(int64_t first_token, int64_t prefix, std::span<const int64_t> lengths, bool equal_pass) {
  std::vector<int64_t> keys;
  std::vector<int64_t> own_keys;
  std::vector<int64_t> prefix_keys;
  int64_t token = first_token;
  for (const int64_t length : lengths) {
    for (int64_t position = 0; prefix > 0 && position < prefix + length; ++position) {
      (position < prefix ? prefix_keys : own_keys).push_back(std::ssize(keys));
      keys.push_back(position < prefix ? position : token + position - prefix);
    }
    token += length;
  }
  Batch batch{{first_token, token - first_token}, AttentionRows(setup_.method, prefix, lengths, device_)};
  batch.rows.cudnn = setup_.cudnn && prefix == 0 && suits_cudnn(lengths, equal_pass);
  if (prefix > 0) {
    batch.keys = upload(keys, device_);
    batch.own_keys = upload(own_keys, device_);
    batch.prefix_keys = upload(prefix_keys, device_);
  }
  batches_.push_back(std::move(batch));
}

Heads Attention::heads_of(const Tensor& qkv, const Batch& batch) const {
  const auto keys_from = [&](int64_t column) {
    const Tensor all = qkv.narrow(1, column, setup_.kv_width());
    if (!batch.keys.defined()) return by_head(batch.tokens(all));
    return by_head(all.index({batch.keys}));
  };
  return {by_head(batch.tokens(qkv).narrow(1, 0, setup_.query_width())), keys_from(setup_.query_width()),
          keys_from(setup_.query_width() + setup_.kv_width())};
}

void Attention::forward(const Tensor& qkv, const AttentionStyle& style, const Tensor& out, const Tensor& log_sum) {
  for (Batch& batch : batches_) {
    const Attended result = attend(batch.rows, heads_of(qkv, batch), style);
    by_head(batch.tokens(out)).copy_(result.out);
    batch.tokens(log_sum).copy_(result.log_sum);
  }
}

void Attention::backward(const Tensor& d_out, const Tensor& qkv, const Tensor& out, const Tensor& log_sum,
                         const AttentionStyle& style, const Tensor& d_qkv) {
  if (batches_.empty()) return;
  const int64_t width = setup_.kv_width();
  const Tensor d_kv = d_qkv.narrow(1, setup_.query_width(), 2 * width);
  const Tensor d_prefix = at::zeros({prefix_, 2 * width}, d_qkv.options().dtype(at::kFloat));
  for (const Batch& batch : batches_) {
    const Attended result{by_head(batch.tokens(out)), batch.tokens(log_sum)};
    const Heads gradients =
        attend_backward(batch.rows, heads_of(qkv, batch), style, result, by_head(batch.tokens(d_out)));
    by_head(batch.tokens(d_qkv).narrow(1, 0, setup_.query_width())).copy_(gradients.q);

    for (const auto& [gradient, column] : {std::pair{gradients.k, int64_t{0}}, std::pair{gradients.v, width}}) {
      const Tensor own = batch.keys.defined() ? gradient.index({batch.own_keys}) : gradient;
      by_head(batch.tokens(d_kv).narrow(1, column, width)).copy_(own);
      if (!batch.keys.defined()) continue;
      const Tensor by_row = gradient.index({batch.prefix_keys}).reshape({-1, prefix_, width});
      d_prefix.narrow(1, column, width).add_(by_row.sum(0, /*keepdim=*/false, at::kFloat));
    }
  }
  if (prefix_ > 0) d_kv.narrow(0, 0, prefix_).add_(d_prefix);
}

int64_t Attention::workspace_bytes(const AttentionSetup& setup, const Workload& workload) {
  const int64_t row = workload.longest_row;
  const int64_t query = setup.query_width();
  const int64_t kv = 2 * setup.kv_width();
  const int64_t size = workload.element_size;
  if (takes_one_row(setup.method)) {  // in float32: the inputs, the gradients, and the scores or the mask
    const int64_t tensors = 4 * row * ((size == 4 ? 3 : 5) * query + (workload.masked ? 4 : 2) * kv);
    if (setup.method == AttentionMethod::Plain)
      return (2 * tensors) + (24 * std::min(kPlainScores, setup.heads * row * row));
    const int64_t tiles = 8 * std::min<int64_t>(row, 256) * std::min<int64_t>(row, 512) * at::get_num_threads();
    return tensors + tiles + (workload.masked ? 5 * row * row : 0);
  }
  const int64_t tokens = std::max(batch_capacity(workload.budget), round_up(row, kCudnnRowMultiple) + kRowPadding);
  // Contiguous copies of out and its gradient, dq, and dk and dv for every query head; then what the method adds.
  int64_t per_token = size * (5 * query + (workload.masked ? 3 : 1) * kv);
  if (setup.method == AttentionMethod::Efficient) per_token += (2 * size + 12) * query;  // repeated heads; float32 sums
  if (setup.method == AttentionMethod::Flash) per_token += 4 * query;                    // dq in float32
  if (setup.method == AttentionMethod::Flash && workload.deterministic) per_token += int64_t{4} * 160 * setup.head_size;
  return tokens * (per_token + (16 * setup.heads));
}

}  // namespace finetune::ops
