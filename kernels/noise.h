#pragma once

#include "kernels/random.h"
#include "kernels/types.h"

namespace finetune::kernels {

// NEFTune's noise: uniform within alpha / sqrt(the length of the token's row * channels).
struct Noise {
  const int64_t* token_keys;
  const int64_t* row_lengths;  // by token
  uint64_t seed;
  float alpha;

  // A uniform draw from -1 to 1.
  constexpr float draw(int64_t token, uint32_t channel) const {
    return signed_uniform(hash_combine(hash_combine(seed, token_keys[token]), channel));
  }
};

void add_noise(const Noise& noise, const Matrix& x, Stream stream);

}  // namespace finetune::kernels
