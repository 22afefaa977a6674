#pragma once

#include "ops/attention_methods.h"

// The parts of attention that lie between matmuls, and the merging of two attentions.
namespace finetune::ops {

// Which keys the rows of a chunk of scores see; kernels/attention.h has the rule.
struct ScoreMask {
  Tensor spans;   // int64 [queries, 2]
  int64_t group;  // query heads to a key head
  int64_t first_key;
  int64_t keys;
  AttentionStyle style;
};

// The softmax of float32 `scores`: [rows, keys], in multiples of 4 and of 8. `log_sum` is float32 [rows].
void attention_weights(const Tensor& scores, const ScoreMask& mask, const Tensor& weights, const Tensor& log_sum);

// Recomputes the weights, and writes the gradient of the scores. `result` and `d_out` have a row for each row of
// scores.
void attention_weights_backward(const Tensor& scores, const ScoreMask& mask, const Tensor& d_weights,
                                const Attended& result, const Tensor& d_out, const Tensor& weights,
                                const Tensor& d_scores);

// Makes `whole` the attention over its own keys and the other's. Outputs are [tokens, heads * head size] here.
void merge_attention(const Attended& other, const Attended& whole);

}  // namespace finetune::ops
