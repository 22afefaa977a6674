#pragma once

#include <span>

#include "ops/operand.h"

// The ways to attend, behind one signature. A row's queries are its last keys: a shared prefix comes before them.
namespace finetune::ops {

enum class AttentionMethod {
  Plain,      // the twin: one row, in chunks of queries. Any device, and the only one with a soft cap
  Cpu,        // one row
  Flash,      // 16 bits, sm_80 and later
  Efficient,  // any type, any GPU
};

constexpr int64_t kPlainScores = 8 << 20;   // scores that the plain method holds at once
constexpr int64_t kCudnnRowMultiple = 512;  // a lone row is padded to it, so that shapes recur

struct AttentionStyle {
  double scale = 1;
  int64_t window = 0;   // a query sees this many keys, itself the last; 0 for all
  double soft_cap = 0;  // scores become cap * tanh(score / cap); 0 for none
};

// The rows of one call.
struct AttentionRows {
  AttentionRows(AttentionMethod method, int64_t prefix, std::span<const int64_t> lengths, at::Device device);

  AttentionMethod method;
  bool cudnn = false;  // the rows are equal and have no prefix, and cuDNN is to take them where no window applies
  int64_t count;
  int64_t longest_query;
  int64_t longest_key;
  Tensor query_offsets;  // int32 [count + 1]
  Tensor key_offsets;
  Tensor padded_positions;  // each query's place in [count, longest_query rounded up to 32]
  // Unused without dropout, but each library's backward pass wants what its forward pass returned.
  std::pair<Tensor, Tensor> random_state;
  std::pair<Tensor, Tensor> cudnn_random_state;
};

// [tokens, heads, head size]. There may be fewer heads of k and v than of q.
struct Heads {
  Tensor q;
  Tensor k;
  Tensor v;
};

struct Attended {
  Tensor out;      // as q
  Tensor log_sum;  // float32 [tokens, heads]: the log-sum-exp of the scores
};

Attended attend(AttentionRows& rows, const Heads& heads, const AttentionStyle& style);
Heads attend_backward(const AttentionRows& rows, const Heads& heads, const AttentionStyle& style,
                      const Attended& result, const Tensor& d_out);

}  // namespace finetune::ops
