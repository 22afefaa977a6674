#include "ops/routing.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/zeros_like.h>

#include "ops/dispatch.h"

namespace finetune::ops {
namespace {

using kernels::ExpertGlu;

Tensor probabilities_of(const Routing& routing) {
  return (routing.logits.to(at::kFloat) - routing.log_sums.unsqueeze(1)).exp_();
}

// [tokens, E]: `values` [tokens, k] at the chosen experts, and 0 elsewhere.
Tensor at_choices(const Routing& routing, const Tensor& values) {
  return at::zeros(routing.logits.sizes(), values.options()).scatter_(1, routing.choices.to(at::kLong), values);
}

Tensor repeated(const Tensor& values, const Tensor& repeats) {
  return repeats.defined() ? values * repeats.unsqueeze(1) : values;
}

// The GLU is gate * up. Each factor is in float32, beside its slope.
struct GluReference {
  GluReference(ExpertGlu glu, const Tensor& gate_up) {
    const std::vector<Tensor> halves = gate_up.to(at::kFloat).chunk(2, 1);
    const Tensor ones = halves[0].new_ones({1}).expand_as(halves[0]);
    if (glu.clamped) {
      const Tensor sharpened = halves[0].clamp_max(ExpertGlu::kLimit).mul_(ExpertGlu::kSharpness);
      gate = at::silu(sharpened).div_(ExpertGlu::kSharpness);
      gate_slope = at::silu_backward(ones, sharpened).masked_fill_(halves[0] > ExpertGlu::kLimit, 0);
      up = halves[1].clamp(-ExpertGlu::kLimit, ExpertGlu::kLimit).add_(1);
      up_slope = halves[1].abs() <= ExpertGlu::kLimit;
      return;
    }
    const bool silu = glu.activation == kernels::Activation::Silu;
    gate = silu ? at::silu(halves[0]) : at::gelu(halves[0], "tanh");
    gate_slope = silu ? at::silu_backward(ones, halves[0]) : at::gelu_backward(ones, halves[0], "tanh");
    up = halves[1];
    up_slope = ones;
  }

  Tensor gate;
  Tensor gate_slope;
  Tensor up;
  Tensor up_slope;
};

}  // namespace

kernels::Routing Routing::for_kernel() const {
  return {raw(logits), raw(choices), raw(weights), raw(log_sums), static_cast<int>(choices.size(1)), renormalise};
}

kernels::ExpertSlots ExpertSlots::for_kernel() const {
  return {raw(slots), raw(offsets), static_cast<int>(count()), static_cast<int>(experts())};
}

void route(const Routing& routing) {
  const int64_t chosen = routing.choices.size(1);
  ensure(chosen <= std::min<int64_t>(kernels::kMostChosen, routing.logits.size(1)), "a token's experts exist");
  const auto reference = [&](RowRange rows) {
    const Routing own = routing.of(rows);
    const Tensor logits = own.logits.to(at::kFloat);
    const Tensor best = logits.argsort(/*stable=*/true, 1, /*descending=*/true).narrow(1, 0, chosen);
    own.choices.copy_(best);
    own.log_sums.copy_(logits.logsumexp(1));
    own.weights.copy_(routing.renormalise ? logits.gather(1, best).softmax(1) : logits.softmax(1).gather(1, best));
  };
  dispatch("the choice of experts", {routing.weights, routing.choices, routing.log_sums},
           bind_kernel(kernels::route, routing), bind_kernel(simd::cpu().route, routing), [&] {
             const int64_t block = reference_block_rows(routing.logits.device().type(), routing.logits.size(1));
             for_chunks(routing.logits.size(0), block, reference);
           });
}

void route_backward(const Routing& routing, const Tensor& d_weights, const Tensor& slopes, const Tensor& repeats,
                    const Tensor& d_logits) {
  ensure_alike(routing.logits, {d_logits});
  ensure_alike(routing.weights, {d_weights});
  const auto kernel = bind_kernel(kernels::route_backward, routing, d_weights, slopes, repeats, d_logits);
  dispatch_rows("the router's gradient", d_logits, kernel, {}, [&](RowRange rows) {
    const Routing own = routing.of(rows);
    const auto through_softmax = [](const Tensor& shares, const Tensor& gradient) {
      return shares * (gradient - (shares * gradient).sum(1, /*keepdim=*/true));
    };
    const Tensor probabilities = probabilities_of(own);
    const Tensor gradient = through_softmax(own.renormalise ? at_choices(own, own.weights) : probabilities,
                                            at_choices(own, rows(d_weights)));
    if (slopes.defined()) gradient.add_(repeated(through_softmax(probabilities, slopes), rows(repeats)));
    rows(d_logits).copy_(gradient);
  });
}

void count_choices(const Routing& routing, const Tensor& repeats, const Tensor& counts, const Tensor& probabilities) {
  const auto reference = [&](RowRange rows) {
    const Routing own = routing.of(rows);
    counts.add_(repeated(at_choices(own, own.weights.new_ones(own.weights.sizes())), rows(repeats)).sum(0));
    if (probabilities.defined()) probabilities.add_(repeated(probabilities_of(own), rows(repeats)).sum(0));
  };
  const auto kernel = bind_kernel(kernels::count_choices, routing, repeats, counts, probabilities);
  dispatch("counting the chosen experts", {counts, probabilities}, kernel, {}, [&] {
    for_chunks(routing.logits.size(0), reference_block_rows(counts.device().type(), counts.numel()), reference);
  });
}

void sort_slots(const Tensor& choices, const ExpertSlots& sorted) {
  ensure(choices.is_contiguous() && choices.numel() == sorted.count(), "each choice has a slot");
  dispatch("sorting by expert", {sorted.slots, sorted.offsets}, bind_kernel(kernels::sort_slots, choices, sorted),
           bind_kernel(simd::cpu().sort_slots, choices, sorted), [&] {
             const auto [experts, slots] = choices.flatten().sort(/*stable=*/true, 0, /*descending=*/false);
             sorted.slots.copy_(slots);
             sorted.offsets.copy_(at::searchsorted(experts, at::arange(sorted.experts() + 1, experts.options())));
           });
}

void sum_slots(const Tensor& by_slot, double scale, const Tensor& residual, const Tensor& out) {
  ensure_alike(out, {residual});
  ensure(by_slot.size(0) % out.size(0) == 0 && by_slot.size(1) == out.size(1), "every token has as many slots");
  const auto kernel = bind_kernel(kernels::sum_slots, by_slot, static_cast<float>(scale), residual, out);
  const auto cpu = bind_kernel(simd::cpu().sum_slots, by_slot, static_cast<float>(scale), residual, out);
  dispatch_rows("the sum over experts", out, kernel, cpu, [&](RowRange rows) {
    const Tensor sum = at::zeros_like(rows(out), at::kFloat);
    for (const Tensor& choice : rows(by_slot.unflatten(0, {out.size(0), -1})).unbind(1)) sum.add_(choice);
    sum.mul_(scale);
    rows(out).copy_(residual.defined() ? sum.add_(rows(residual)) : sum);
  });
}

void weighted_glu(ExpertGlu glu, const Tensor& gate_up, const Tensor& weights, const Tensor& out) {
  ensure(gate_up.size(1) == 2 * out.size(1) && weights.numel() == out.size(0), "each row has a gate and a weight");
  const auto kernel = bind_kernel(kernels::weighted_glu, glu, gate_up, weights, out);
  const auto cpu = bind_kernel(simd::cpu().weighted_glu, glu, gate_up, weights, out);
  dispatch_rows("the experts' GLU", out, kernel, cpu, [&](RowRange rows) {
    const GluReference factors(glu, rows(gate_up));
    rows(out).copy_(factors.gate.mul_(factors.up).mul_(rows(weights.view({-1, 1}))));
  });
}

void weighted_glu_backward(ExpertGlu glu, const Tensor& gate_up, const Tensor& weights, const Tensor& values,
                           const Tensor& d_gate_up, const Tensor& d_weights) {
  ensure_alike(gate_up, {d_gate_up});
  ensure_alike(weights, {d_weights});
  const auto reference = [&](RowRange rows) {
    const GluReference factors(glu, rows(gate_up));
    const Tensor weight = rows(weights.view({-1, 1}));
    const Tensor gradient = rows(values) * weight;
    rows(d_gate_up).slice(1, 0, values.size(1)).copy_(factors.gate_slope.mul_(factors.up).mul_(gradient));
    rows(d_gate_up).slice(1, values.size(1)).copy_(gradient.mul_(factors.gate).mul_(factors.up_slope));
    const Tensor activated = factors.gate.mul_(factors.up);
    rows(d_weights.view(-1)).copy_((activated * rows(values)).sum(1));
    rows(values).copy_(activated.mul_(weight));
  };
  const auto kernel = bind_kernel(kernels::weighted_glu_backward, glu, gate_up, weights, values, d_gate_up, d_weights);
  const auto cpu = bind_kernel(simd::cpu().weighted_glu_backward, glu, gate_up, weights, values, d_gate_up, d_weights);
  dispatch("the gradient of the experts' GLU", {d_gate_up, values, d_weights}, kernel, cpu, [&] {
    for_chunks(values.size(0), reference_block_rows(values.device().type(), gate_up.size(1)), reference);
  });
}

void sigmoid(const Tensor& logits, const Tensor& weights) {
  if (!weights.is_meta()) weights.copy_(logits).sigmoid_();
}

void sigmoid_backward(const Tensor& weights, const Tensor& d_weights, const Tensor& d_logits) {
  if (Tensor gradient = d_weights; !gradient.is_meta())
    d_logits.copy_(at::sigmoid_backward_out(gradient, d_weights, weights));
}

}  // namespace finetune::ops
