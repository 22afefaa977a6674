#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ops/attention_methods.h"

namespace finetune::ops {

// Causal attention within each row of one pass. A token's row of qkv is [q, k, v], head after head.
// The rows are served in batches, which bound what the library allocates.
//
// A shared prefix makes two calls for a batch: its rows attend to themselves, and then to the prefix. The two results
// are merged by their log-sum-exps. Given the merged result, each call's backward pass gives its share of the
// gradients.
class Attention {
 public:
  // The pass is `prefix` tokens that every row attends to, then each row's own `lengths`.
  // `budget` is the pass's, in tokens, and is at least the longest whole row.
  Attention(const AttentionSetup& setup, int64_t prefix, std::span<const int64_t> lengths, int64_t budget,
            at::Device device);

  // out: [tokens, heads * head_size]; log_sum: float32 [tokens, heads]. `d_out` is contiguous.
  void forward(const Tensor& qkv, const AttentionStyle& style, const Tensor& out, const Tensor& log_sum);
  void backward(const Tensor& d_out, const Tensor& qkv, const Tensor& out, const Tensor& log_sum,
                const AttentionStyle& style, const Tensor& d_qkv);

  struct Workload {
    int64_t budget;
    int64_t longest_row;
    int64_t longest_prefix;
    bool windowed;  // some layer's window is shorter than the longest row
  };
  // A bound on what forward or backward allocates.
  static int64_t workspace_bytes(const AttentionSetup& setup, const Workload& workload);

 private:
  struct Batch {
    RowRange tokens;
    AttentionRows own;
    // Those of its tokens and rows that follow a prefix. The prefix itself is the first batch's first row.
    RowRange followers;
    std::vector<int64_t> lengths;
    // Made when first needed: for layers that see all the prefix, and for those whose window cuts into it.
    std::optional<AttentionRows> to_prefix;
    std::optional<AttentionRows> to_window;
  };

  AttentionRows& rows_to_prefix(Batch& batch, const AttentionStyle& style) const;
  Heads heads_of(const Tensor& qkv, RowRange tokens) const;
  Heads heads_to_prefix(const Tensor& qkv, const Batch& batch, const AttentionRows& rows) const;
  Tensor by_head(const Tensor& flat) const { return flat.unflatten(1, {-1, setup_.head_size}); }

  AttentionSetup setup_;
  int64_t prefix_;
  at::Device device_;
  std::vector<Batch> batches_;
};

}  // namespace finetune::ops
