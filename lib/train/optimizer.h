#pragma once

#include "config/config.h"
#include "ops/optimizer.h"

namespace finetune {

// Adam or AdamW with clipping, over the adapter's flat buffers.
class Optimizer {
 public:
  Optimizer(const TrainerConfig& trainer, const ops::Tensor& parameters, const ops::Tensor& gradients);

  const ops::OptimizerBuffers& buffers() const { return buffers_; }

  // `update` counts from 0. Writes the gradient's norm, and changes nothing unless it is finite.
  void step(int64_t update, double rate, double loss_scale, const ops::Tensor& norm) const;

 private:
  OptimizerConfig settings_;
  ClippingConfig clipping_;
  ops::OptimizerBuffers buffers_;
};

}  // namespace finetune
