#pragma once

#include "kernels/types.h"

namespace finetune::kernels {

enum class Rule { Adam, Sgd, Lion };

// One optimizer step. The host computes every value that does not depend on the gradient.
struct OptimizerStep {
  Rule rule;
  float unscale;  // undoes the loss scale
  float max_norm;
  float max_value;
  float l2;    // weight decay that is added to the gradient
  float fade;  // decoupled weight decay: learning rate * decay
  // first = keep * first + admit * gradient. Lion's direction mixes `first` and the gradient by `mix` instead.
  float keep;
  float admit;
  float mix;
  bool nesterov;
  float beta2;
  float second_correction;  // sqrt(1 - beta2^t)
  float eps;
  float step_size;  // the learning rate; for Adam, divided by 1 - beta1^t
  // LoRA+: from element `first_boosted` on, the learning rate is multiplied by `boost`.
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

// Writes the gradient's norm, clips, steps unless the norm is not finite, and zeroes the gradient.
// `partials` is scratch space for kNormPartials values.
void optimize(const OptimizerBuffers& buffers, const OptimizerStep& step, float* partials, float* norm, Stream stream);

}  // namespace finetune::kernels
