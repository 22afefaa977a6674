#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "config/config.h"

namespace finetune {

struct Draw {
  std::span<const int32_t> seen;  // the prompt, and the answer so far
  double uniform;                 // above 0 and below 1
};

// The next token for each row of float32 `logits`, which it overwrites. The steps and their order are Transformers'.
std::vector<int32_t> choose_tokens(const at::Tensor& logits, std::span<const Draw> draws,
                                   const GenerationConfig& settings);

}  // namespace finetune
