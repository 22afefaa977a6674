#pragma once

#include <functional>
#include <map>

#include "ops/tensors.h"

// Attention over a micro-batch, and the backends (methods) that attention_methods.cpp puts behind one signature.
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
  bool cudnn;              // whether cuDNN takes long rows and equal rows
  // These also decide a call's memory.
  at::DeviceType device;
  int64_t element_size;
  bool deterministic;

  int64_t query_width() const { return heads * head_size; }
  int64_t kv_width() const { return kv_heads * head_size; }
};

struct AttentionStyle {
  double scale = 1;
  int64_t window = 0;    // a query sees this many keys, including its own; 0 for all
  double soft_cap = 0;   // scores become cap * tanh(score / cap); 0 for none
  bool two_way = false;  // within the tree's pictures, a query also sees the later keys, whatever the window
};

// The rows of one call, end to end. In a causal call, each row attends to itself. Otherwise each row attends to
// separate, earlier keys. Such a call takes no window, but the plain and CPU methods can hide a query's first keys.
//
// So no causal call has more keys than queries. The memory-efficient backward pass would get that case wrong under a
// window, because it does not shift the window's mask.
struct AttentionRows {
  struct Sizes {
    std::span<const int64_t> queries;  // by row
    std::span<const int64_t> keys;     // by row; empty in a causal call
    std::span<const int64_t> unseen;   // by query: how many of its row's first keys are hidden; may be empty
  };

  AttentionRows(const AttentionSetup& setup, const Sizes& sizes, at::Device device);

  AttentionMethod method;
  bool causal;
  bool cudnn = false;  // the rows are equal and causal, and go to cuDNN unless a window applies
  int64_t count;
  int64_t longest_query;
  int64_t longest_key;  // for the plain method, all keys of a non-causal call count as one row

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

// If `in` has only some of the keys that gave `result`, the gradients are the share of those keys.
struct AttentionBackward {
  const AttentionRows& rows;
  const Heads& in;
  const AttentionStyle& style;
  const Attended& result;
  const Tensor& d_out;  // contiguous
};

Heads attend_backward(const AttentionBackward& call);

struct CallSize {
  int64_t rows;
  int64_t tokens;   // queries or keys, whichever are more
  int64_t longest;  // of the rows
};

// A bound on what a call allocates, assuming that nothing is freed before its end, so fragmentation cannot matter. The
// plain method's scores come on top.
int64_t call_bytes(const AttentionSetup& setup, const CallSize& size);

// The plain method, in plain_attention.cpp.
namespace plain_attention {

// The queries in a chunk, for a call of that size.
int64_t chunk_for(const AttentionSetup& setup, bool causal, int64_t tokens, int64_t longest_key);
// A bound on the memory of one chunk's scores, for calls of up to that size.
int64_t scores_bytes(const AttentionSetup& setup, bool causal, int64_t tokens, int64_t longest_key);
// A bound on the padding of a call's queries and keys.
int64_t most_padding(const AttentionSetup& setup, int64_t tokens);

Attended forward(const AttentionRows& rows, const Heads& in, const AttentionStyle& style);
Heads backward(const AttentionBackward& call);

}  // namespace plain_attention

// A micro-batch as a tree of shared prefixes, with its nodes laid end to end. A token attends to the earlier tokens of
// its node, and to all of the node's ancestors. A node's children are adjacent, and come after the node.
struct TokenTree {
  std::span<const int64_t> lengths;
  std::span<const int64_t> parents;    // -1 for a root; empty if all are
  std::span<const RowRange> pictures;  // each within one node
};

// Causal attention over one micro-batch. A token's row of qkv is [q, k, v], head after head.
//
// Any tree needs only two kinds of call. In the first, each node attends to itself. In the second, the children of each
// parent attend to a copy of the keys from the root down to that parent. The two results are merged by their
// log-sum-exps. Given the merged result, each call's backward pass gives its share of the gradients. Calls are split
// into batches, to bound what the library allocates.
//
// Two-way attention within pictures is a third share, merged alike. In reverse order, the keys after a query are the
// keys before it. So a causal call on a picture's reversed queries, but for the last, and its reversed keys, but for
// the first, gives each query just its later keys.
class Attention {
 public:
  // `budget` is the most tokens in a micro-batch, and is at least the length of the longest row.
  Attention(const AttentionSetup& setup, const TokenTree& tree, int64_t budget, at::Device device);

  // out: [tokens, heads * head_size]; log_sum: float32 [tokens, heads]. `d_out` is contiguous.
  void forward(const Tensor& qkv, const AttentionStyle& style, const Tensor& out, const Tensor& log_sum);
  // The optional `store` is given dq, dk and dv, and must leave them in d_qkv. They are usually views of d_qkv already.
  // If a single GPU call computed them all, `store` is given that call's tensors, which saves a copy.
  void backward(const Tensor& d_out, const Tensor& qkv, const Tensor& out, const Tensor& log_sum,
                const AttentionStyle& style, const Tensor& d_qkv, const std::function<void(const Heads&)>& store = {});

  struct Workload {
    int64_t budget;
    int64_t longest_row;
    int64_t longest_prefix;  // that two rows share
    bool windowed;           // some layer's window is shorter than the longest row
    bool two_way = false;
  };
  // A bound on what forward or backward allocates.
  static int64_t workspace_bytes(const AttentionSetup& setup, const Workload& workload);

 private:
  struct Node {
    RowRange tokens;
    int64_t parent;
    int64_t position;  // of its first token

    int64_t end_position() const { return position + tokens.count; }
  };

  // Some tokens of one node's children, and the number of preceding keys that those tokens may see.
  struct Siblings {
    RowRange tokens;
    int64_t parent;
    int64_t keys;
  };

  struct OwnCall {
    RowRange tokens;
    AttentionRows rows;
  };

  struct AncestorCall {
    RowRange tokens;
    AttentionRows rows;
    Tensor keys;            // int64: the token that each key is a copy of
    Tensor distinct;        // those tokens, once each
    Tensor distinct_index;  // each key's index in `distinct`. Undefined if no key repeats
  };

  struct AheadCall {
    AttentionRows rows;
    Tensor queries;  // int64: the tokens, like `keys`
    Tensor keys;
  };

  std::span<AheadCall> ahead_calls(const AttentionStyle& style);
  Heads gathered_heads(const Tensor& qkv, const AheadCall& call) const;
  std::vector<AncestorCall>& ancestor_calls(const AttentionStyle& style);
  std::vector<Siblings> siblings_for(const AttentionSetup& setup, int64_t window) const;
  AncestorCall ancestor_call(const AttentionSetup& setup, std::span<const Siblings> batch, int64_t window) const;
  Heads heads_of(const Tensor& qkv, RowRange tokens) const;
  Heads gathered_heads(const Tensor& qkv, const AncestorCall& call) const;
  Tensor by_head(const Tensor& flat) const { return flat.unflatten(1, {-1, setup_.head_size}); }

  AttentionSetup setup_;
  int64_t budget_;
  at::Device device_;
  std::vector<Node> nodes_;
  std::vector<int64_t> positions_;  // by token, if any node has a parent
  std::vector<OwnCall> own_calls_;
  std::map<int64_t, std::vector<AncestorCall>> ancestor_calls_;  // by window, or 0 for none; made on first use
  std::vector<RowRange> pictures_;
  std::vector<AheadCall> ahead_calls_;  // made on first use
};

// Gives each head's softmax one more score, from float32 `sinks` [heads], whose value is zero. The backward pass needs
// no change, since it takes each key's share from the new `log_sum`.
void add_sinks(const Tensor& sinks, const Tensor& out, const Tensor& log_sum);

// A token's keys are the cache's rows table[entry - position] to table[entry], so sequences can share keys.
struct CachedKeys {
  Tensor cache;      // a row is [k, v], head after head
  Tensor table;      // int64
  Tensor entries;    // int64 [tokens]
  Tensor positions;  // int64 [tokens]
  Tensor sinks;      // may be undefined
};

// `q` and `out` are [tokens, heads * head_size].
void attend_to_cache(const Tensor& q, const CachedKeys& keys, int64_t head_size, const AttentionStyle& style,
                     const Tensor& out);

}  // namespace finetune::ops
