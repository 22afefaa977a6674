#pragma once

#include "kernels/optimizer.h"
#include "ops/operand.h"

namespace finetune::ops {

// Flat float32 tensors of one size.
struct OptimizerBuffers {
  Tensor parameters;
  Tensor gradients;
  Tensor first_moments;
  Tensor second_moments;
};

using kernels::AdamStep;

// Writes the gradient's norm to float32 `norm`, clips, steps and clears the gradient.
// If the norm is not finite it only clears.
void adam(const OptimizerBuffers& buffers, const AdamStep& step, const Tensor& norm);

}  // namespace finetune::ops
