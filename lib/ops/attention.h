#pragma once

#include <span>
#include <vector>

#include "ops/attention_methods.h"

namespace finetune::ops {

struct AttentionSetup {
  int64_t heads;
  int64_t kv_heads;
  int64_t head_size;
  AttentionMethod method;  // for ragged rows
  bool cudnn;              // for long or equal ones

  int64_t query_width() const { return heads * head_size; }
  int64_t kv_width() const { return kv_heads * head_size; }
};

// Causal attention within each row of one pass. A token's row of qkv is [q, k, v], head after head.
// The rows are served in batches, which bound what the library allocates.
class Attention {
 public:
  // The pass is `prefix` tokens that every row attends to, then each row's own `lengths`.
  // `budget` is the pass's, in tokens, and is at least the longest whole row.
  Attention(const AttentionSetup& setup, int64_t prefix, std::span<const int64_t> lengths, int64_t budget,
            at::Device device);

  // out: [tokens, heads * head_size]; log_sum: float32 [tokens, heads].
  void forward(const Tensor& qkv, const AttentionStyle& style, const Tensor& out, const Tensor& log_sum);
  void backward(const Tensor& d_out, const Tensor& qkv, const Tensor& out, const Tensor& log_sum,
                const AttentionStyle& style, const Tensor& d_qkv);

  struct Workload {
    int64_t budget;
    int64_t longest_row;
    int64_t element_size;
    bool masked;  // by a shared prefix or a window
    bool deterministic;
  };
  // A bound on what one call allocates.
  static int64_t workspace_bytes(const AttentionSetup& setup, const Workload& workload);

 private:
  struct Batch {
    RowRange tokens;
    AttentionRows rows;
    // With a prefix: the pass's tokens that make the keys, and where among those the own and the prefix's ones lie.
    Tensor keys;
    Tensor own_keys;
    Tensor prefix_keys;
  };

  void add_batch(int64_t first_token, int64_t prefix, std::span<const int64_t> lengths, bool equal_pass);
  Heads heads_of(const Tensor& qkv, const Batch& batch) const;
  Tensor by_head(const Tensor& flat) const { return flat.unflatten(1, {-1, setup_.head_size}); }

  AttentionSetup setup_;
  int64_t prefix_;
  at::Device device_;
  std::vector<Batch> batches_;
};

}  // namespace finetune::ops
