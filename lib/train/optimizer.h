#pragma once

#include "config/config.h"
#include "ops/rowwise.h"

namespace finetune {

// Adam, AdamW, SGD or Lion with clipping, over the adapter's flat buffers.
class Optimizer {
 public:
  // Elements before `first_trained` are frozen. LoRA+ raises the learning rate from `first_boosted` on.
  Optimizer(const Config& config, const ops::Tensor& parameters, const ops::Tensor& gradients, int64_t first_trained,
            int64_t first_boosted);

  const ops::OptimizerBuffers& buffers() const { return buffers_; }

  // `done` counts the earlier steps. Writes the gradient's `norm`, and changes nothing else unless the norm and `loss`
  // are finite and `interrupted` is 0. The three are one-element tensors, so the host need not wait for the device.
  void step(int64_t done, double rate, double loss_scale, const ops::Tensor& loss, const ops::Tensor& interrupted,
            const ops::Tensor& norm) const;

 private:
  const Config& config_;
  int64_t first_trained_;
  int64_t first_boosted_;
  ops::OptimizerBuffers buffers_;
};

}  // namespace finetune
