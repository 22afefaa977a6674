#pragma once

#include "kernels/types.h"

namespace finetune::kernels {

enum class Rule { Adam, Sgd, Lion };

// One step, with all that does not depend on the gradient worked out by the host.
struct OptimizerStep {
  Rule rule;
  float unscale;  // undoes the loss scale
  float max_norm;
  float max_value;
  float l2;    // weight decay that is added to the gradient
  float fade;  // and that is taken from the weights: rate * decay
  // first = keep * first + admit * gradient. Lion's direction mixes the two by `mix` in place of `keep`.
  float keep;
  float admit;
  float mix;
  bool nesterov;
  float beta2;
  float second_correction;  // sqrt(1 - beta2^t)
  float eps;
  float step_size;  // the rate; for Adam, over 1 - beta1^t
  // LoRA+: from this element on, the rate is this many times as high.
  int64_t first_boosted;
  float boost;
};

struct OptimizerBuffers {
  float* parameters;
  float* gradients;
  float* first_moments;
  float* second_moments;
  float* previous;  // the parameters before the latest step that was taken
  int64_t count;
};

constexpr int kNormPartials = 512;

// Writes the gradient's norm, clips, steps and clears the gradient. If the norm is not finite it only clears.
// `partials` is scratch space for kNormPartials values.
void optimize(const OptimizerBuffers& buffers, const OptimizerStep& step, float* partials, float* norm, Stream stream);

}  // namespace finetune::kernels
