#include "ops/attention_weights.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include <cmath>

#include "base/error.h"
#include "kernels/attention.h"
#include "ops/dispatch.h"

namespace finetune::ops {
namespace {

kernels::ScoreMask kernel_mask(const Tensor& scores, const ScoreMask& mask) {
  ensure(scores.is_contiguous() && scores.size(0) % 4 == 0 && scores.size(1) % 8 == 0, "scores come in whole packs");
  return {pointer<int64_t>(mask.spans),
          mask.spans.size(0),
          mask.group,
          mask.first_key,
          mask.keys,
          mask.style.window,
          static_cast<float>(mask.style.scale),
          static_cast<float>(mask.style.soft_cap)};
}

// bool, for some rows of the scores.
Tensor hidden_keys(const ScoreMask& mask, RowRange rows, int64_t columns) {
  const auto options = mask.spans.options();
  const Tensor queries = at::arange(rows.first, rows.first + rows.count, options).div_(mask.group, "floor");
  const Tensor spans = mask.spans.index_select(0, queries.remainder_(mask.spans.size(0)));
  const Tensor position = spans.narrow(1, 1, 1);
  Tensor first = spans.narrow(1, 0, 1);
  if (mask.style.window > 0) first = first.maximum(position + (1 - mask.style.window));
  const Tensor keys = at::arange(mask.first_key, mask.first_key + columns, options);
  return keys.lt(first).logical_or_(keys.gt(position.clamp_max(mask.keys - 1)));
}

Tensor capped(const Tensor& scores, const AttentionStyle& style) {
  return style.soft_cap > 0 ? (scores * (style.scale / style.soft_cap)).tanh_().mul_(style.soft_cap)
                            : scores * style.scale;
}

}  // namespace

void attention_weights(const Tensor& scores, const ScoreMask& mask, const Tensor& weights, const Tensor& log_sum) {
  const auto kernel = [&](kernels::Stream stream) {
    kernels::attention_weights(matrix(scores), kernel_mask(scores, mask), matrix(weights), pointer<float>(log_sum),
                               stream);
  };
  const auto twin = [&](RowRange rows) {
    const Tensor hidden = hidden_keys(mask, rows, scores.size(1));
    const Tensor seen = capped(rows(scores), mask.style).masked_fill_(hidden, -INFINITY);
    rows(log_sum).copy_(seen.logsumexp(1));
    rows(weights).copy_(seen.sub_(rows(log_sum).unsqueeze(1)).exp_().masked_fill_(hidden, 0));
  };
  dispatch_rows("attention's softmax", weights, kernel, {}, twin, log_sum);
}

void attention_weights_backward(const Tensor& scores, const ScoreMask& mask, const Tensor& d_weights,
                                const Attended& result, const Tensor& d_out, const Tensor& weights,
                                const Tensor& d_scores) {
  const AttentionStyle& style = mask.style;
  const auto kernel = [&](kernels::Stream stream) {
    kernels::attention_weights_backward(
        matrix(scores), kernel_mask(scores, mask),
        {matrix(d_weights), matrix(result.out), matrix(d_out), pointer<float>(result.log_sum)}, matrix(weights),
        matrix(d_scores), stream);
  };
  const auto twin = [&](RowRange rows) {
    const Tensor values = capped(rows(scores), style);
    const Tensor weight =
        (values - rows(result.log_sum).unsqueeze(1)).exp_().masked_fill_(hidden_keys(mask, rows, scores.size(1)), 0);
    const Tensor dots = (rows(d_out).to(at::kFloat) * rows(result.out)).sum(1, /*keepdim=*/true);
    const Tensor gradient = (rows(d_weights) - dots).mul_(weight).mul_(style.scale);
    if (style.soft_cap > 0) gradient.mul_(1 - values.div_(style.soft_cap).square_());
    rows(weights).copy_(weight);
    rows(d_scores).copy_(gradient);
  };
  dispatch_rows("the gradient of attention's softmax", d_scores, kernel, {}, twin, weights);
}

void merge_attention(const Attended& other, const Attended& whole) {
  ensure_alike(whole.out, {other.out});
  ensure_alike(whole.log_sum, {other.log_sum});
  const auto kernel = [&](kernels::Stream stream) {
    kernels::merge_attention(matrix(other.out), matrix(other.log_sum), matrix(whole.out), matrix(whole.log_sum),
                             stream);
  };
  const auto twin = [&](RowRange rows) {
    const auto by_head = [&](const Tensor& out) { return rows(out).unflatten(1, {whole.log_sum.size(1), -1}); };
    const Tensor share = (rows(other.log_sum) - rows(whole.log_sum)).sigmoid_().unsqueeze(2);
    by_head(whole.out).copy_(by_head(whole.out).to(at::kFloat).lerp(by_head(other.out).to(at::kFloat), share));
    rows(whole.log_sum).copy_(rows(whole.log_sum).logaddexp(rows(other.log_sum)));
  };
  dispatch_rows("the merging of attentions", whole.out, kernel, {}, twin, whole.log_sum);
}

}  // namespace finetune::ops
