#pragma once

#include "kernels/common/ptx.cuh"
#include "kernels/glu.h"

namespace finetune::kernels {

struct Activated {
  float value;
  float slope;
};

// Both activations are x * sigmoid(z): z = x for SiLU, and z = 2 sqrt(2 / pi) (x + 0.044715 x^3) for tanh GELU.
__device__ inline Activated activate(Activation activation, float x) {
  const bool silu = activation == Activation::Silu;
  const float linear = silu ? 1 : 1.5957691216F;
  const float cubic = silu ? 0 : 0.0713548163F;
  const float sigmoid = sigmoid_of(x * (linear + (cubic * x * x)));
  return {x * sigmoid, sigmoid * (1 + (x * (1 - sigmoid) * (linear + (3 * cubic * x * x))))};
}

}  // namespace finetune::kernels
