#pragma once

#include <span>

#include "ops/operand.h"

namespace finetune::ops {

// One module's float32 adapter, and its place in a product that joins up to three modules.
struct LoraModule {
  Tensor a;  // [rank, in]
  Tensor b;  // [out, rank]
  double scale = 1;
  int64_t first_rank = 0;
  int64_t first_out = 0;
  Tensor magnitudes;  // DoRA only: [out]

  int64_t rank() const { return a.size(0); }
  int64_t out() const { return b.size(0); }
};

// Writes the modules' A, stacked, into a: [ranks, in], and scale * B, block-diagonal, into b: [outs, ranks].
// All else becomes zero.
void place_lora(std::span<const LoraModule> modules, const Tensor& a, const Tensor& b);

// A mask is a function of the seed, the token's key and the channel, and is never stored.
struct Dropout {
  Tensor token_keys;  // int64 [tokens]
  uint64_t seed = 0;
  double probability = 0;
};

// out = x * mask
void dropout(const Tensor& x, const Dropout& dropout, const Tensor& out);

// dx += (du a) * mask, for du: [tokens, rank] and a: [rank, in].
void add_dropped_product(const Tensor& du, const Tensor& a, const Dropout& dropout, const Tensor& dx);

}  // namespace finetune::ops
