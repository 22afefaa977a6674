#pragma once

#include "ops/operand.h"

namespace finetune::ops {

// For twins on any device: fold(fold(seed, key), i) of kernels/random.h, for each token's key and each i below `count`.
// int64 [tokens, count].
Tensor random_bits(uint64_t seed, const Tensor& token_keys, int64_t count);

}  // namespace finetune::ops
