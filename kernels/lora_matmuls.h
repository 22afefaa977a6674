#pragma once

#include "kernels/lora.h"

// LoRA's matmuls, for when they cannot be folded into the base weight's matmul. The kernels draw the dropout masks as
// they stage the input in shared memory, so neither a mask nor a masked copy is ever stored.
namespace finetune::kernels {

// The modules of one projection, each with its own ranks and its own mask.
struct MaskedModules {
  struct Module {
    DropoutMask mask;
    int first_lora_rank;
    int lora_rank;
  };
  Module modules[LoraModules::kMost];
  int count;
};

// For each module's ranks: u = (x * mask) a'. x: [tokens, in]; a: [ranks, in]; u: [tokens, ranks].
void dropped_down(const Matrix& x, const Matrix& a, const MaskedModules& lora, const Matrix& u, Stream stream);

// For each module's ranks: da += du' (x * mask), in float32. The tokens are split over blocks, whose sums are written
// to `partials` and then added in a fixed order.
void add_a_gradient(const Matrix& du, const Matrix& x, const MaskedModules& lora, float* partials, const Matrix& da,
                    Stream stream);
int64_t count_a_gradient_partials(const MaskedModules& lora, int64_t in);

// y = y * row_scales + the sum over the modules of (left right) * mask + residual, rounded once.
struct LoraSum {
  Matrix left;   // [tokens, ranks]
  Matrix right;  // [ranks, y's columns], or its transpose
  bool transpose_right;
  MaskedModules lora;       // may have none
  const float* row_scales;  // optional, as is `residual`
  Matrix residual;
};
void add_lora(const LoraSum& sum, const Matrix& y, Stream stream);

}  // namespace finetune::kernels
