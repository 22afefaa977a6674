#pragma once

#include <ATen/core/Tensor.h>

#include "config/config.h"

namespace finetune {

// What the rows of logits are sampled with, on their device.
struct Draws {
  at::Tensor uniforms;  // float64 [rows, 1], above 0 and below 1
  at::Tensor seen;      // int64 [rows, any]: each row's tokens so far, with any repeats. Only for a repetition penalty
};

// For float32 `logits`, which are overwritten: int64 [rows], with -1 where they are not finite.
// It is as in Transformers: the repetition penalty, then temperature, top-k and top-p. The host does not wait.
at::Tensor choose_tokens(const at::Tensor& logits, const Draws& draws, const GenerationConfig& settings);

}  // namespace finetune
