#pragma once

#include "kernels/types.h"

namespace finetune::kernels {

struct CrossEntropy {
  const int64_t* labels;  // [rows]
  int64_t vocabulary;     // later columns are padding
  float soft_cap;         // logits become cap * tanh(logit / cap); 0 for none
  float gradient_scale;   // 0 leaves the logits as they are
};

// Writes each row's loss, and replaces the logits by their scaled gradient.
void cross_entropy(const Matrix& logits, const CrossEntropy& loss, float* losses, Stream stream);

}  // namespace finetune::kernels
