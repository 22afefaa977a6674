#pragma once

#include "config/config.h"
#include "ops/optimizer.h"

namespace finetune {

// Adam, AdamW, SGD or Lion with clipping, over the adapter's flat buffers.
class Optimizer {
 public:
  // Elements before `first_trained` are frozen. LoRA+ raises the rate from `first_boosted` on.
  Optimizer(const Config& config, const ops::Tensor& parameters, const ops::Tensor& gradients, int64_t first_trained,
            int64_t first_boosted);

  const ops::OptimizerBuffers& buffers() const { return buffers_; }

  // These decide on the device, from one-element tensors, so that the host need not wait for the answer.
  void cancel_step_if(const ops::Tensor& condition) const;
  void cancel_step_unless_finite(const ops::Tensor& value) const;

  // `update` counts from 0. Writes the gradient's norm, and changes nothing unless it is finite.
  void step(int64_t update, double rate, double loss_scale, const ops::Tensor& norm) const;

 private:
  const Config& config_;
  int64_t first_trained_;
  int64_t first_boosted_;
  ops::OptimizerBuffers buffers_;
};

}  // namespace finetune
