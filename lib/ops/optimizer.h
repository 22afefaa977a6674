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
  Tensor previous;  // the parameters before the latest step that was taken
};

using kernels::OptimizerStep;

// Writes the gradient's norm to float32 `norm`, clips, steps and clears the gradient.
// If the norm is not finite it only clears.
void optimize(const OptimizerBuffers& buffers, const OptimizerStep& step, const Tensor& norm);

}  // namespace finetune::ops
