#include "train/optimizer.h"

#include <ATen/ops/zeros_like.h>

#include <cmath>

namespace finetune {

Optimizer::Optimizer(const Config& config, const ops::Tensor& parameters, const ops::Tensor& gradients,
                     int64_t first_trained, int64_t first_boosted)
    : config_(config),
      first_trained_(first_trained),
      first_boosted_(first_boosted),
      buffers_{parameters, gradients.narrow(0, 0, parameters.numel()), at::zeros_like(parameters),
               at::zeros_like(parameters), at::zeros_like(parameters)} {}

void Optimizer::step(int64_t done, double rate, double loss_scale, const ops::Tensor& loss,
                     const ops::Tensor& interrupted, const ops::Tensor& norm) const {
  // A step is skipped when the gradient's norm is not finite, so one NaN in the gradient cancels the step.
  buffers_.gradients[first_trained_].add_(loss.mul(0));  // 0 for a finite loss, else NaN
  buffers_.gradients[first_trained_].masked_fill_(interrupted.gt(0), NAN);

  const OptimizerConfig& settings = config_.trainer.optimizer;
  const ClippingConfig& clipping = config_.trainer.gradient_clipping;
  const auto [beta1, beta2] = settings.betas;
  const bool decoupled = settings.type == OptimizerType::AdamW || settings.type == OptimizerType::Lion;
  ops::OptimizerStep step{};
  step.unscale = 1 / loss_scale;
  step.max_norm = std::min(clipping.clipglobalnorm.value_or(INFINITY), clipping.clipnorm.value_or(INFINITY));
  step.max_value = clipping.clipvalue.value_or(INFINITY);
  step.l2 = decoupled ? 0 : settings.weight_decay;
  step.fade = decoupled ? rate * settings.weight_decay : 0;
  step.step_size = rate;
  step.first_boosted = first_boosted_ - first_trained_;
  step.boost = config_.adapter.loraplus_lr_ratio.value_or(1);

  if (settings.type == OptimizerType::Sgd) {
    step.rule = kernels::Rule::Sgd;
    step.keep = settings.momentum;
    step.admit = done == 0 || settings.momentum == 0 ? 1 : 1 - settings.dampening;  // as in PyTorch
    step.nesterov = settings.nesterov;
  } else if (settings.type == OptimizerType::Lion) {
    step.rule = kernels::Rule::Lion;
    step.keep = beta2;
    step.admit = 1 - beta2;
    step.mix = beta1;
  } else {
    const auto steps = static_cast<double>(done + 1);
    step.rule = kernels::Rule::Adam;
    step.keep = beta1;
    step.admit = 1 - beta1;
    step.beta2 = beta2;
    step.second_correction = std::sqrt(1 - std::pow(step.beta2, steps));
    step.eps = settings.eps;
    step.step_size = rate / (1 - std::pow(beta1, steps));
  }
  const auto trained = [&](const ops::Tensor& buffer) { return buffer.slice(0, first_trained_); };
  if (first_trained_ > 0) buffers_.gradients.slice(0, 0, first_trained_).zero_();
  ops::optimize({trained(buffers_.parameters), trained(buffers_.gradients), trained(buffers_.first_moments),
                 trained(buffers_.second_moments), trained(buffers_.previous)},
                step, norm);
}

}  // namespace finetune
