#pragma once

#include "ops/operand.h"

namespace finetune::ops {

// For twins on any device: hash_combine(hash_combine(seed, key), i) of kernels/random.h, for each token's key and each
// i below `count`. int64 [tokens, count].
Tensor random_bits(uint64_t seed, const Tensor& token_keys, int64_t count);

// NEFTune: adds noise that is uniform within alpha / sqrt(row length * channels). Like a dropout mask, it is a function
// of the seed, the token's key and the channel. The keys and the lengths are int64 [tokens].
void add_noise(const Tensor& token_keys, const Tensor& row_lengths, uint64_t seed, double alpha, const Tensor& x);

}  // namespace finetune::ops
