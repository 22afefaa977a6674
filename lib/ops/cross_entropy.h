#pragma once

#include "ops/operand.h"

namespace finetune::ops {

struct LossSettings {
  int64_t vocabulary;     // columns beyond it are padding
  double soft_cap;        // logits become cap * tanh(logit / cap); 0 for none
  double gradient_scale;  // 0 leaves the logits as they are
};

// Writes each row's loss to float32 `losses`, and replaces the logits by their scaled gradient.
void cross_entropy(const Tensor& logits, const Tensor& labels, const LossSettings& settings, const Tensor& losses);

}  // namespace finetune::ops
