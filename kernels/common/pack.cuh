#pragma once

#include <cuda_runtime.h>

#include "kernels/types.h"

namespace finetune::kernels {

// N neighbouring elements, aligned so that they move in one instruction.
template <typename T, int N, size_t Alignment = sizeof(T) * N>
struct alignas(Alignment) Pack {
  T values[N];

  __device__ T& operator[](int index) { return values[index]; }
  __device__ const T& operator[](int index) const { return values[index]; }
};

template <int N>
using Floats = Pack<float, N>;

template <int N, typename T>
__device__ Floats<N> load(const T* address) {
  const Pack<T, N> stored = *reinterpret_cast<const Pack<T, N>*>(address);
  Floats<N> values;
  for (int i = 0; i < N; ++i) values[i] = static_cast<float>(stored[i]);
  return values;
}

template <int N, typename T>
__device__ void store(T* address, const Floats<N>& values) {
  Pack<T, N> stored;
  for (int i = 0; i < N; ++i) stored[i] = static_cast<T>(values[i]);
  *reinterpret_cast<Pack<T, N>*>(address) = stored;
}

template <typename T>
__device__ T* row_of(const Matrix& matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + (row * matrix.stride);
}

// Distributes the packs of `columns` elements over the block, and calls body(first column) for this thread's packs.
template <int N, typename Body>
__device__ void for_packs(int64_t columns, Body body) {
  const int end = static_cast<int>(columns);
  const int step = static_cast<int>(blockDim.x) * N;
#pragma unroll 2
  for (int column = static_cast<int>(threadIdx.x) * N; column < end; column += step) body(column);
}

}  // namespace finetune::kernels
