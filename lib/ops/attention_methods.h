#pragma once

#include <span>
#include <vector>

#include "ops/operand.h"

// The ways to attend, behind one signature.
namespace finetune::ops {

enum class AttentionMethod {
  Plain,      // matmuls and a softmax, on chunks of queries. Any device, and on a GPU the only one with a soft cap
  Cpu,        // our own flash attention, in float32
  Flash,      // 16 bits, sm_80 and later
  Efficient,  // any type, any GPU
};

const char* name_of(AttentionMethod method);

constexpr int64_t kCudnnRowMultiple = 512;  // a lone row is padded to it, so that shapes recur

struct AttentionSetup {
  int64_t heads;
  int64_t kv_heads;
  int64_t head_size;
  AttentionMethod method;  // for ragged rows
  bool cudnn;              // for long or equal ones
  // What else decides a call's memory.
  at::DeviceType device;
  int64_t element_size;
  bool deterministic;

  int64_t query_width() const { return heads * head_size; }
  int64_t kv_width() const { return kv_heads * head_size; }
};

struct AttentionStyle {
  double scale = 1;
  int64_t window = 0;   // a query sees this many keys, itself the last; 0 for all
  double soft_cap = 0;  // scores become cap * tanh(score / cap); 0 for none
};

// The rows of one call, end to end. Either each attends causally to itself, or each has keys of its own, which come
// before it. Those calls take no window, but the plain and CPU methods can hide a query's first keys.
//
// So no call has a causal mask and more keys than queries. The efficient kernel's backward pass would get that wrong
// under a window, whose mask it does not shift.
struct AttentionRows {
  struct Sizes {
    std::span<const int64_t> queries;  // by row
    std::span<const int64_t> keys;     // by row; empty in a causal call
    std::span<const int64_t> unseen;   // by query: how many of its row's first keys; may be empty
  };

  AttentionRows(const AttentionSetup& setup, const Sizes& sizes, at::Device device);

  AttentionMethod method;
  bool causal;
  bool cudnn = false;  // the rows are equal and causal, and cuDNN is to take them where no window applies
  int64_t count;
  int64_t longest_query;
  int64_t longest_key;  // to the plain method, the keys of a call that is not causal are all one row

  Tensor query_offsets;  // all but plain: int32 [count + 1]
  Tensor key_offsets;
  Tensor padded_positions;  // efficient: each query's place in [count, longest_query rounded up to 32]
  // Unused without dropout, but each library's backward pass wants what its forward pass returned.
  std::pair<Tensor, Tensor> random_state;
  std::pair<Tensor, Tensor> cudnn_random_state;

  std::vector<int64_t> spans;  // plain and CPU: each query's first and last key, before any window
  int64_t chunk = 0;           // plain: the queries that are taken at once, to which `spans` is padded
  Tensor spans_on_device;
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

// The call's keys may be only some of those that gave `result`: the gradients are then its share. `d_out` is
// contiguous.
Heads attend_backward(const AttentionRows& rows, const Heads& heads, const AttentionStyle& style,
                      const Attended& result, const Tensor& d_out);

struct CallSize {
  int64_t rows;
  int64_t tokens;   // queries or keys, whichever are more
  int64_t longest;  // of the rows
};

// A bound on all that a call allocates, as if nothing were freed before its end. That leaves no room for fragmentation
// to matter. The plain method's scores come on top.
int64_t call_bytes(const AttentionSetup& setup, const CallSize& size);

}  // namespace finetune::ops
