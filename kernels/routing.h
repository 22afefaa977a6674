#pragma once

#include "kernels/glu.h"

// A mixture of experts, around its matmuls. Each token chooses k of E experts. Token t's j-th choice is the *slot*
// t k + j, and every matrix between the router and the final sum has one row for each slot, in that order.
namespace finetune::kernels {

constexpr int kMostChosen = 32;  // a warp's lanes hold one token's choices

struct Routing {
  Matrix logits;     // [tokens, E]
  int32_t* choices;  // [tokens, k]: experts, from the largest logit down. The lower index wins a tie
  float* weights;    // [tokens, k]
  float* log_sums;   // [tokens]: the log-sum-exp of all E logits
  int chosen;        // k
  bool renormalise;  // the weights are a softmax over the chosen logits, and otherwise entries of one over all E
};

// Fills the choices, weights and log-sums.
void route(const Routing& routing, Stream stream);

// The optional `slopes` [E] are a further gradient of every token's E probabilities. A token stands for `repeats`
// tokens, or for one without them.
void route_backward(const Routing& routing, const float* d_weights, const float* slopes, const int64_t* repeats,
                    const Matrix& d_logits, Stream stream);

// Adds to each expert's count of slots, and to the optional sum of its probabilities.
void count_choices(const Routing& routing, const int64_t* repeats, float* counts, float* probabilities, Stream stream);

// Expert e has slots[offsets[e]] to slots[offsets[e + 1] - 1], in ascending order.
struct ExpertSlots {
  int32_t* slots;    // [count]
  int32_t* offsets;  // [experts + 1]
  int count;
  int experts;
};

void sort_slots(const int32_t* choices, const ExpertSlots& sorted, Stream stream);

// out = residual + scale * the sum of each token's rows of `by_slot`. `residual` is optional, and may be `out`.
void sum_slots(const Matrix& by_slot, float scale, const Matrix& residual, const Matrix& out, Stream stream);

// An expert's activation of a row [gate, up]. The clamped form ignores `activation`, and is (u + 1) g sigmoid(1.702 g),
// where g = min(gate, 7) and u = clamp(up, -7, 7).
struct ExpertGlu {
  static constexpr float kLimit = 7;
  static constexpr float kSharpness = 1.702F;

  Activation activation = Activation::Silu;
  bool clamped = false;

  bool operator==(const ExpertGlu&) const = default;
};

// out = weights[row] * glu(gate_up)
void weighted_glu(ExpertGlu glu, const Matrix& gate_up, const float* weights, const Matrix& out, Stream stream);

// `values` has the gradient of weighted_glu's result, and gets that result itself.
void weighted_glu_backward(ExpertGlu glu, const Matrix& gate_up, const float* weights, const Matrix& values,
                           const Matrix& d_gate_up, float* d_weights, Stream stream);

}  // namespace finetune::kernels
