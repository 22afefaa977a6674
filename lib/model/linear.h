#pragma once

#include "model/dequantiser.h"

namespace finetune {

// A projection with its adapter, on some tokens: y = x W' + u b', where u = dropout(x) a'. W is frozen, so the backward
// pass computes the gradients of x, A and B but never of W, which saves a third of the matmul work.
//
// `x` and `dy` have spare columns after each row. With u copied there, [x, u] [W, b]' is the whole projection in one
// matmul, and likewise in the backward pass. Where that cannot be done, the adapter's term is added to the result.
// The ops between the matmuls take LoRA's work on: each computes the thin product that the next matmul needs, and adds
// the term that the last matmul left out. See ops/fused.h.
struct Linear {
  const MatmulWeights& weights;
  const LoraGroup& gradients;
  Tensor bias;
  ops::Dropout dropout;  // each module mixes its first_out into the seed
  ops::Arena& scratch;

  bool adapted() const { return weights.a.defined(); }
  bool has_dora() const { return weights.gains.defined(); }

  // The thin products, u = x a' and du = dy b, for the op that writes x or dy to compute.
  ops::LoraProduct lora_down(const Tensor& u) const;
  ops::LoraProduct lora_down_gradient(const Tensor& dy) const;

  // `residual` is added if it is defined.
  void forward(const ops::Operand& x, const Tensor& u, const Tensor& y, const Tensor& residual = {}) const;
  // Like forward, but leaves to the op that reads y whatever the base's matmul cannot add.
  [[nodiscard]] ops::Unfinished start_forward(const ops::Operand& x, const Tensor& u, const Tensor& y) const;

  // `dx` may be undefined. Under DoRA input_gradient adds to du, and so must come before adapter_gradient.
  [[nodiscard]] ops::Unfinished input_gradient(const ops::Operand& dy, const Tensor& dx) const;
  enum class Done { Nothing, A, B };
  void adapter_gradient(const Tensor& x, const Tensor& u, const Tensor& dy, Done done = Done::Nothing) const;
  // The gradient of one factor, for the op that writes x or dy to add. That factor is then `done`.
  ops::AGradient a_gradient(const Tensor& dy) const;
  ops::BGradient b_gradient(const Tensor& u) const;
};

}  // namespace finetune
