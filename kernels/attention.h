#pragma once

#include "kernels/types.h"

// The softmax between attention's matmuls, and the merging of attention over two sets of keys.
namespace finetune::kernels {

// The attention mask for a chunk of scores. Row r belongs to query r / group % queries, and column c to key first_key +
// c. A query attends to a span of keys, cut off at `keys`. A sliding window counts back from the span's end.
struct ScoreMask {
  const int64_t* spans;  // [queries, 2]: the first key and the last
  int64_t queries;
  int64_t group;  // query heads per key head
  int64_t first_key;
  int64_t keys;
  int64_t window;  // 0 for none
  float scale;
  float soft_cap;  // 0 for none
};

// Rows of scores come in multiples of 4, and columns in multiples of 8.

// weights = softmax(soft cap(scale * scores)) over the unmasked keys, and 0 elsewhere. `scores` is float32. A fully
// masked query has a log-sum-exp of minus infinity.
void attention_weights(const Matrix& scores, const ScoreMask& mask, const Matrix& weights, float* log_sum,
                       Stream stream);

// The backward pass's inputs for each row of scores. `out` and `log_sum` cover all of the query's keys, even if the
// chunk has only some of those keys.
struct AttentionResult {
  Matrix d_weights;  // float32
  Matrix out;
  Matrix d_out;
  const float* log_sum;
};

// Recomputes the weights, and writes the gradient of the raw scores.
void attention_weights_backward(const Matrix& scores, const ScoreMask& mask, const AttentionResult& result,
                                const Matrix& weights, const Matrix& d_scores, Stream stream);

// Merges the other attention into (out, log_sum), which then covers both sets of keys. Outputs are [tokens, heads *
// head size], and log-sum-exps are float32 [tokens, heads].
void merge_attention(const Matrix& other, const Matrix& other_log_sum, const Matrix& out, const Matrix& log_sum,
                     Stream stream);

// Adds one more score to each head's softmax, from float32 `sinks` [heads], with a value of zero.
void add_sinks(const float* sinks, const Matrix& out, const Matrix& log_sum, Stream stream);

}  // namespace finetune::kernels
