#pragma once

#include "kernels/gate.h"
#include "kernels/glu.h"
#include "kernels/norm.h"
#include "kernels/optimizer.h"
#include "kernels/rope.h"
#include "ops/tensors.h"

namespace finetune::ops {

// The ops that work row by row or element by element: RMSNorm, RoPE, GLU, the loss, NEFTune's noise and the optimizer.

// RMSNorm over each group of `width` columns. The default, with no weight, stands for no norm at all.
struct Norm {
  Tensor weight;  // float32 [columns]
  int64_t width = 0;
  double eps = 0;

  kernels::Norm for_kernel() const;
};

// sum = x + branch; out = rms_norm(sum). `branch` may be undefined, and then `sum` too. `out` may be `x`.
void add_rms_norm(const Tensor& x, const Tensor& branch, const Norm& norm, const Tensor& sum, const Operand& out);
inline void rms_norm(const Tensor& x, const Norm& norm, const Operand& out) { add_rms_norm(x, {}, norm, {}, out); }

enum class Write { Replace, Accumulate };

// `dx` may be `dy`.
void rms_norm_backward(const Tensor& dy, const Tensor& x, const Norm& norm, Write write, const Operand& dx);

enum class Direction { Forward, Backward };

// Each token's angles: float32 [tokens, pairs]. Element i of a head is rotated together with element i + pairs.
struct Angles {
  Tensor cos;
  Tensor sin;

  kernels::Rotation for_kernel(int64_t heads, int64_t head_size, Direction direction) const;
};

// Rotates the first `heads` heads of each row, those of q and k, in place. The backward pass is the inverse rotation.
void rope(const Operand& qkv, const Angles& angles, int64_t heads, int64_t head_size, Direction direction);

using kernels::Activation;

// out = activation(gate) * up, where a row of gate_up is [gate, up].
void glu(Activation activation, const Tensor& gate_up, const Operand& out);

// If `out` is defined, the forward result is recomputed into `out`, which may be `dy`.
void glu_backward(Activation activation, const Tensor& dy, const Tensor& gate_up, const Operand& d_gate_up,
                  const Tensor& out);

using kernels::Gate;

// out = x * function(gates). `out` may be either input.
void gate(Gate function, const Tensor& x, const Tensor& gates, const Tensor& out);
// `dx` may be undefined. Either result may be `dy`.
void gate_backward(Gate function, const Tensor& dy, const Tensor& x, const Tensor& gates, const Tensor& dx,
                   const Tensor& d_gates);

struct LossSettings {
  int64_t vocabulary;     // columns beyond it are padding
  double soft_cap;        // logits become cap * tanh(logit / cap); 0 for none
  double gradient_scale;  // 0 leaves the logits as they are
};

// Writes each row's loss to float32 `losses`, and replaces the logits by their scaled gradient.
void cross_entropy(const Tensor& logits, const Tensor& labels, const LossSettings& settings, const Tensor& losses);

// For reference implementations: hash_combine(hash_combine(seed, key), i) of kernels/random.h, for each token's key and
// each i below `count`. int64 [tokens, count].
Tensor random_bits(uint64_t seed, const Tensor& token_keys, int64_t count);

// NEFTune: adds uniform noise within alpha / sqrt(row length * channels). Like a dropout mask, the noise is a function
// of the seed, the token's key and the channel. `token_keys` and `row_lengths` are int64 [tokens].
void add_noise(const Tensor& token_keys, const Tensor& row_lengths, uint64_t seed, double alpha, const Tensor& x);

// Flat float32 tensors of one size.
struct OptimizerBuffers {
  Tensor parameters;
  Tensor gradients;
  Tensor first_moments;
  Tensor second_moments;
  Tensor previous;  // the parameters before the latest step that was taken

  kernels::OptimizerBuffers for_kernel() const;
};

using kernels::OptimizerStep;

// Writes the gradient's norm to float32 `norm`, clips, steps unless the norm is not finite, and zeroes the gradient.
void optimize(const OptimizerBuffers& buffers, const OptimizerStep& step, const Tensor& norm);

}  // namespace finetune::ops
