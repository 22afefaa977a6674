#pragma once

#include "kernels/types.h"

namespace finetune::kernels {

// One Adam step, with all that does not depend on the gradient worked out by the host.
struct AdamStep {
  float unscale;  // undoes the loss scale
  float max_norm;
  float max_value;
  float l2;      // Adam's weight decay, added to the gradient
  float shrink;  // AdamW's: 1 - rate * decay
  float beta1;
  float beta2;
  float step_size;          // rate / (1 - beta1^t)
  float second_correction;  // sqrt(1 - beta2^t)
  float eps;
};

struct OptimizerBuffers {
  float* parameters;
  float* gradients;
  float* first_moments;
  float* second_moments;
  int64_t count;
};

constexpr int kNormPartials = 512;

// Writes the gradient's norm, clips, steps and clears the gradient. If the norm is not finite it only clears.
// `partials` is scratch space for kNormPartials values.
void adam(const OptimizerBuffers& buffers, const AdamStep& step, float* partials, float* norm, Stream stream);

}  // namespace finetune::kernels
