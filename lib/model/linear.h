#pragma once

#include "model/expander.h"

namespace finetune {

// y = x W' + u b', where u = dropout(x) a' is the adapter's down projection, for some tokens of one pass.
// The inputs `x` and `dy` have spare columns after their rows, in which u and its gradient ride.
struct Linear {
  const Expanded& weights;
  const LoraGroup& gradients;
  Tensor bias;
  ops::Dropout dropout;  // each module mixes its own place into the seed
  ops::Arena& scratch;

  bool adapted() const { return weights.a.defined(); }

  void lora_down(const Tensor& x, const Tensor& u) const;
  // `residual` is added if it is defined.
  void forward(const ops::Operand& x, const Tensor& u, const Tensor& y, const Tensor& residual = {}) const;

  // In this order, as the first leaves the gradient of u beside dy. `dx` may be undefined.
  void input_gradient(const ops::Operand& dy, const Tensor& dx) const;
  void adapter_gradient(const Tensor& x, const Tensor& u, const Tensor& dy) const;
};

}  // namespace finetune
