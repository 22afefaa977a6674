#pragma once

#include "kernels/types.h"

// The gated delta rule. Each value head has a state S [key size, value size], which is zero at a row's start. With
// beta = sigmoid(b) and g = -exp(a_log) softplus(a + dt_bias), each token does this:
//
//   S = exp(g) S;   update = beta (v - S' k);   S += k update';   out = S' q
//
// Training takes a *chunk* of up to 64 tokens at once, as matmuls. Within a chunk, G is the running sum of g, L is the
// last token, and D[i, j] = exp(G[i] - G[j]) for j <= i. With S at the chunk's start, and a row for each token:
//
//   inverse  = (1 + the strictly lower part of beta (k k') D)^-1        [64, 64]
//   scores   = (q k') D                                                 [64, 64]
//   updates  = inverse (beta (v - exp(G) k S))
//   out      = exp(G) q S + scores updates
//   S        = exp(G[L]) S + k' (exp(G[L] - G) updates)
namespace finetune::kernels {

constexpr int kChunkTokens = 64;
constexpr int kLargestDeltaKey = 128;

// Matrices have a row for each token, head after head. Consecutive value heads share a key head.
struct DeltaTokens {
  Matrix q;
  Matrix k;
  Matrix v;
  Matrix b;
  Matrix a;
};

struct DeltaRule : DeltaTokens {
  const float* a_log;  // by value head, like dt_bias
  const float* dt_bias;
  int key_heads;

  constexpr int value_heads() const { return static_cast<int>(b.columns); }
  constexpr int group() const { return value_heads() / key_heads; }
  constexpr int key_size() const { return static_cast<int>(k.columns) / key_heads; }
  constexpr int value_size() const { return static_cast<int>(v.columns) / value_heads(); }
};

// A state is stored wherever another chunk starts from it: within a node of the tree, and at the end of a shared
// prefix.
struct DeltaChunk {
  static constexpr int64_t kNoState = -1;

  int64_t first;  // token
  int64_t count;
  int64_t state_in;
  int64_t state_out;
  // The chunk's place in its node, as bits.
  static constexpr int64_t kStarts = 1;
  static constexpr int64_t kEnds = 2;
  static constexpr int64_t kFirstReader = 4;  // no earlier chunk has this state_in
  int64_t place;

  constexpr bool is(int64_t bit) const { return (place & bit) != 0; }
};

// What the forward pass leaves for the backward pass. A tree's chunks lie together, in the order of its nodes, in which
// a node's children are adjacent.
struct DeltaChunks {
  const DeltaChunk* chunks;
  const int64_t* trees;  // [tree_count + 1]: where each tree's chunks start
  int count;
  int tree_count;

  Matrix inverses;  // [tokens, value heads * 64], like `scores`
  Matrix scores;
  float* decays;   // G: [tokens, value heads]
  Matrix updates;  // as v
  Matrix states;   // [states * value heads * key size, value size]
};

void delta_rule(const DeltaRule& rule, const DeltaChunks& chunks, const Matrix& out, Stream stream);
// `d_states` is scratch space with the shape of the states.
void delta_rule_backward(const DeltaRule& rule, const DeltaChunks& chunks, const Matrix& d_out, const Matrix& d_states,
                         const DeltaTokens& gradients, Stream stream);

// One sequence's tokens in a micro-batch of generation.
struct DeltaSequence {
  int64_t first;
  int64_t count;
  int64_t slot;
  int64_t position;  // of the first token. At 0 the state starts from zero
};

// Generation goes token by token, and keeps float32 `states`: [slots, value heads, key size, value size].
void advance_delta_rule(const DeltaRule& rule, const DeltaSequence* sequences, int64_t count, float* states,
                        const Matrix& out, Stream stream);

}  // namespace finetune::kernels
