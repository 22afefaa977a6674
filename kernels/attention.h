#pragma once

#include "kernels/types.h"

// The parts of attention that lie between matmuls, and the merging of two attentions.
namespace finetune::kernels {

// Which keys the rows of a chunk of scores see. Row r belongs to query r / group % queries, and column c to key
// first_key + c. A query sees a span of keys, as far as they exist. A window counts back from the last.
struct ScoreMask {
  const int64_t* spans;  // [queries, 2]: the first key and the last
  int64_t queries;
  int64_t group;  // query heads to a key head
  int64_t first_key;
  int64_t keys;
  int64_t window;  // 0 for none
  float scale;
  float soft_cap;  // 0 for none
};

// Rows of scores come in multiples of 4, and columns in multiples of 8.

// weights = softmax(soft cap(scale * scores)) over the keys that are seen, and 0 elsewhere. `scores` is float32.
// A query that sees nothing has a log-sum-exp of minus infinity.
void attention_weights(const Matrix& scores, const ScoreMask& mask, const Matrix& weights, float* log_sum,
                       Stream stream);

// What the backward pass has for each row of scores. `out` and `log_sum` are those of the whole attention, of which
// these keys may be only a part.
struct AttentionResult {
  Matrix d_weights;  // float32
  Matrix out;
  Matrix d_out;
  const float* log_sum;
};

// Recomputes the weights, and writes the gradient of the raw scores.
void attention_weights_backward(const Matrix& scores, const ScoreMask& mask, const AttentionResult& result,
                                const Matrix& weights, const Matrix& d_scores, Stream stream);

// Makes (out, log_sum) the attention over its own keys and the other's. Outputs are [tokens, heads * head size], and
// log-sum-exps float32 [tokens, heads].
void merge_attention(const Matrix& other, const Matrix& other_log_sum, const Matrix& out, const Matrix& log_sum,
                     Stream stream);

}  // namespace finetune::kernels
