#include "train/optimizer.h"

#include <ATen/ops/zeros_like.h>

#include <cmath>

namespace finetune {

Optimizer::Optimizer(const TrainerConfig& trainer, const ops::Tensor& parameters, const ops::Tensor& gradients)
    : settings_(trainer.optimizer),
      clipping_(trainer.gradient_clipping),
      buffers_{parameters, gradients.narrow(0, 0, parameters.numel()), at::zeros_like(parameters),
               at::zeros_like(parameters)} {}

void Optimizer::step(int64_t update, double rate, double loss_scale, const ops::Tensor& norm) const {
  const auto [beta1, beta2] = settings_.betas;
  const auto steps = static_cast<double>(update + 1);
  const bool decoupled = settings_.type == OptimizerType::AdamW;
  ops::AdamStep step{};
  step.unscale = 1 / loss_scale;
  step.max_norm = std::min(clipping_.clipglobalnorm.value_or(INFINITY), clipping_.clipnorm.value_or(INFINITY));
  step.max_value = clipping_.clipvalue.value_or(INFINITY);
  step.l2 = decoupled ? 0 : settings_.weight_decay;
  step.shrink = decoupled ? 1 - (rate * settings_.weight_decay) : 1;
  step.beta1 = beta1;
  step.beta2 = beta2;
  step.step_size = rate / (1 - std::pow(step.beta1, steps));
  step.second_correction = std::sqrt(1 - std::pow(step.beta2, steps));
  step.eps = settings_.eps;
  ops::adam(buffers_, step, norm);
}

}  // namespace finetune
