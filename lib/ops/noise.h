#pragma once

#include "ops/operand.h"

namespace finetune::ops {

// NEFTune: adds noise that is uniform within alpha / sqrt(row length * channels). Like a dropout mask, it is a function
// of the seed, the token's key and the channel. The keys and the lengths are int64 [tokens].
void add_noise(const Tensor& token_keys, const Tensor& row_lengths, uint64_t seed, double alpha, const Tensor& x);

}  // namespace finetune::ops
