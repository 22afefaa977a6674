#pragma once

#include <cuda_fp8.h>

#include "kernels/common/pack.cuh"
#include "kernels/common/reduce.cuh"

namespace finetune::kernels {

using Fp8 = __nv_fp8_e4m3;

// For the end of a kernel with one block per row: casts the row just written to FP8, while the row is still cached.
template <typename T, int N>
__device__ void cast_own_row(const Matrix& matrix, const Fp8Rows& fp8) {
  if (fp8.data == nullptr) return;
  __syncthreads();
  const int64_t row = blockIdx.x;
  const T* source = row_of<T>(matrix, row);
  float largest = 1e-30F;  // a row of zeros still needs a scale
  for_packs<N>(matrix.columns, [&](int column) {
    const Floats<N> values = load<N>(source + column);
    for (int i = 0; i < N; ++i) largest = fmaxf(largest, fabsf(values[i]));
  });
  largest = block_reduce<Max>(largest);
  if (threadIdx.x == 0) fp8.scales[row] = largest / kLargestFp8;

  const float factor = kLargestFp8 / largest;
  Fp8* target = static_cast<Fp8*>(fp8.data) + (row * matrix.columns);
  for_packs<N>(matrix.columns, [&](int column) {
    Floats<N> values = load<N>(source + column);
    for (int i = 0; i < N; ++i) values[i] *= factor;
    store(target + column, values);
  });
}

}  // namespace finetune::kernels
