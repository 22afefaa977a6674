#pragma once

#include "kernels/types.h"

namespace finetune::kernels {

constexpr int64_t kMatmulWorkspaceBytes = 32 << 20;

// out = alpha * op(a) op(b) + addend, summed in float32. `addend` is optional and may be `out`.
struct Matmul {
  Matrix a;
  bool transpose_a;
  Matrix b;
  bool transpose_b;
  Matrix addend;
  Matrix out;
  float alpha;
  // Both or neither, for FP8: a factor for each row of `out`, and one for each column.
  const float* row_scales;
  const float* column_scales;
};

// Through cuBLASLt, whose algorithm is chosen once a shape. False, with nothing done, if it has none for this GPU.
bool matmul(const Matmul& product, void* workspace, Stream stream);

}  // namespace finetune::kernels
