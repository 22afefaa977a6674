#pragma once

#include <span>
#include <vector>

#include "ops/operand.h"

// The ways to attend, behind one signature.
namespace finetune::ops {

enum class AttentionMethod {
  Plain,      // matmuls and a softmax, on chunks of queries. Any device, and the only one with a soft cap
  Cpu,        // one row at a time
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

// The rows of one call. Without a prefix, each attends causally to itself. With one, each attends only to that many
// keys, which come before it: the libraries take a copy of them for each row, and no window; the plain method takes
// them once.
//
// So no call has a causal mask and more keys than queries. The efficient kernel's backward pass would get that wrong
// under a window, whose mask it does not shift.
struct AttentionRows {
  AttentionRows(const AttentionSetup& setup, int64_t prefix, std::span<const int64_t> lengths, at::Device device);

  AttentionMethod method;
  bool causal;
  bool cudnn = false;  // the rows are equal and causal, and cuDNN is to take them where no window applies
  int64_t count;
  int64_t longest_query;
  int64_t longest_key;

  Tensor query_offsets;  // flash and efficient: int32 [count + 1]
  Tensor key_offsets;
  Tensor padded_positions;  // efficient: each query's place in [count, longest_query rounded up to 32]
  // Unused without dropout, but each library's backward pass wants what its forward pass returned.
  std::pair<Tensor, Tensor> random_state;
  std::pair<Tensor, Tensor> cudnn_random_state;

  int64_t chunk = 0;           // plain: the queries that are taken at once
  std::vector<int64_t> spans;  // and for each, padded to whole chunks, its row's first key and its own position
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
