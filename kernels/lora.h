#pragma once

#include "kernels/random.h"
#include "kernels/types.h"

namespace finetune::kernels {

// One module's float32 adapter, and its place in a matmul that joins up to three modules.
struct LoraModule {
  const float* a;  // [rank, in]
  const float* b;  // [out, rank]
  float scale;
  int64_t lora_rank;
  int64_t first_lora_rank;
  int64_t out;
  int64_t first_out;
};

struct LoraModules {
  static constexpr int kMost = 4;
  LoraModule modules[kMost];
  int count;
};

// Writes the modules' A, stacked, into a: [ranks, in], and scale * B, block-diagonal, into b: [outs, ranks].
// All other elements become zero.
void place_lora(const LoraModules& lora, const Matrix& a, const Matrix& b, Stream stream);

// u = x a', for a few tokens. `a` is the adapter's own float32 A, so decoding needs no place_lora.
void lora_down(const Matrix& x, const Matrix& a, const Matrix& u, Stream stream);

// out = x * mask
void dropout(const Matrix& x, const DropoutMask& mask, const Matrix& out, Stream stream);

}  // namespace finetune::kernels
