#pragma once

#include "kernels/routing.h"
#include "ops/tensors.h"

// The ops of a mixture of experts, around its matmuls. kernels/routing.h defines slots, and says what each op computes.
namespace finetune::ops {

struct Routing {
  Tensor logits;    // [tokens, E]
  Tensor choices;   // int32 [tokens, k]
  Tensor weights;   // float32 [tokens, k]
  Tensor log_sums;  // float32 [tokens]
  bool renormalise;

  Routing of(RowRange tokens) const {
    return {tokens(logits), tokens(choices), tokens(weights), tokens(log_sums), renormalise};
  }
  kernels::Routing for_kernel() const;
};

void route(const Routing& routing);
// `d_weights` is like the weights. float32 `slopes` [E] and int64 `repeats` [tokens] may be undefined.
void route_backward(const Routing& routing, const Tensor& d_weights, const Tensor& slopes, const Tensor& repeats,
                    const Tensor& d_logits);
// Adds to float32 [E] sums. `repeats` and `probabilities` may be undefined.
void count_choices(const Routing& routing, const Tensor& repeats, const Tensor& counts, const Tensor& probabilities);

struct ExpertSlots {
  Tensor slots;    // int32 [tokens * k]
  Tensor offsets;  // int32 [E + 1]

  int64_t count() const { return slots.size(0); }
  int64_t experts() const { return offsets.size(0) - 1; }
  kernels::ExpertSlots for_kernel() const;
};

void sort_slots(const Tensor& choices, const ExpertSlots& sorted);
void sum_slots(const Tensor& by_slot, double scale, const Tensor& residual, const Tensor& out);

// `weights` and `d_weights` are float32, with a value for each row.
void weighted_glu(kernels::ExpertGlu glu, const Tensor& gate_up, const Tensor& weights, const Tensor& out);
void weighted_glu_backward(kernels::ExpertGlu glu, const Tensor& gate_up, const Tensor& weights, const Tensor& values,
                           const Tensor& d_gate_up, const Tensor& d_weights);

// A shared expert's weights, float32 [tokens, 1], by LibTorch's own kernels. The backward op overwrites `d_weights`.
void sigmoid(const Tensor& logits, const Tensor& weights);
void sigmoid_backward(const Tensor& weights, const Tensor& d_weights, const Tensor& d_logits);

}  // namespace finetune::ops
