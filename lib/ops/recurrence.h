#pragma once

#include "kernels/convolution.h"
#include "kernels/delta_rule.h"
#include "ops/attention.h"

// The ops that mix tokens through a state: the short convolution, and the gated delta rule. A row starts with no state,
// and a child in a tree of shared prefixes starts with its parent's.
namespace finetune::ops {

// A shared prefix stores the delta rule's state. If no prefix is shorter than this, a micro-batch's tokens bound their
// number.
constexpr int64_t kShortestRecurrentPrefix = kernels::kChunkTokens / 2;

// Which tokens of a micro-batch follow which. The tensors' sizes depend only on the number of tokens.
struct TokenOrder {
  // In generation, each row goes on from the state in its slot of the cache. Both are empty otherwise.
  struct Continued {
    std::span<const int64_t> slots;      // by row
    std::span<const int64_t> positions;  // by token
  };

  TokenOrder(const TokenTree& tree, const Continued& continued, int64_t taps, Arena& arena);

  int64_t rows;
  // All int64, as in kernels::Convolution.
  Tensor inputs;
  Tensor offsets;
  Tensor readers;
  Tensor history_rows;  // where each token's input is stored. Row 0 takes those that no later token needs

  std::vector<kernels::DeltaChunk> chunks;
  int64_t tree_count = 0;
  std::vector<kernels::DeltaSequence> sequences;
  // The same on the device, and kernels::DeltaChunks::trees.
  Tensor placed_chunks;
  Tensor placed_sequences;
  Tensor placed_trees;
};

// The rows of a convolution's history, for that many slots.
constexpr int64_t count_history_rows(int64_t taps, int64_t slots) { return 1 + ((taps - 1) * slots); }

struct Convolution {
  const TokenOrder& order;
  Tensor weights;  // float32 [taps, channels]
  Tensor bias;     // float32; may be undefined
  bool activates;  // SiLU follows
  Tensor history;  // in generation: [count_history_rows, channels]

  kernels::Convolution for_kernel() const;
};

// Also updates the history.
void convolve(const Convolution& convolution, const Tensor& x, const Tensor& out);
// Overwrites `dy`.
void convolve_backward(const Convolution& convolution, const Tensor& dy, const Tensor& x, const Tensor& dx);

// These mirror kernels/delta_rule.h, which has the shapes and the mathematics.
struct DeltaTokens {
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor b;
  Tensor a;

  kernels::DeltaTokens for_kernel() const;
};

struct DeltaRule {
  const TokenOrder& order;
  DeltaTokens tokens;
  Tensor a_log;
  Tensor dt_bias;
  int64_t key_heads;

  kernels::DeltaRule for_kernel() const;
};

// What the forward pass leaves for the backward pass. The contents are each implementation's own affair.
struct DeltaMemory {
  static DeltaMemory take(Arena& arena, int64_t tokens, int64_t value_heads, int64_t key_size, int64_t value_size,
                          at::ScalarType dtype);

  Tensor inverses;
  Tensor scores;
  Tensor decays;
  Tensor updates;
  Tensor states;
};

// A bound on what the reference implementation allocates, at the published sizes.
constexpr int64_t kDeltaReferenceBytes = 32 << 20;

void delta_rule(const DeltaRule& rule, const DeltaMemory& memory, const Tensor& out);
void delta_rule_backward(const DeltaRule& rule, const DeltaMemory& memory, const Tensor& d_out,
                         const DeltaTokens& gradients, Arena& scratch);
// For generation. `states` is float32 [slots, value heads, key size, value size].
void advance_delta_rule(const DeltaRule& rule, const Tensor& states, const Tensor& out);

}  // namespace finetune::ops
