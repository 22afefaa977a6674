#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "kernels/failure.h"
#include "kernels/types.h"

namespace finetune::kernels {

constexpr int kWarp = 32;
constexpr int kPack = 8;  // elements that a thread moves at once: 16 bytes of a 16-bit type

constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

// std::min takes references, and device code cannot take a reference to a constant.
template <typename Number>
constexpr Number at_most(Number number, Number most) {
  return number < most ? number : most;
}

// The thread count for `items` pieces of work, in whole warps and at most `most`.
constexpr int threads_for(int64_t items, int most = 256) {
  return static_cast<int>(std::min<int64_t>(ceil_div(items, kWarp) * kWarp, most));
}

struct Grid {
  int64_t x;
  int64_t y = 1;
};

// Whether the card has compute capability 9.0. A process drives one card.
inline bool is_hopper() {
  static const bool answer = [] {
    int device = 0;
    int major = 0;
    return cudaGetDevice(&device) == cudaSuccess &&
           cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device) == cudaSuccess && major == 9;
  }();
  return answer;
}

// `SharedBytes` is the size of the kernel's large_shared. If the card refuses that much, the launch fails.
template <auto Kernel, size_t SharedBytes = 0, typename... Arguments>
void launch(Grid grid, int threads, Stream stream, Arguments... arguments) {
  if (grid.x == 0 || grid.y == 0) return;
  if constexpr (SharedBytes > 0) cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SharedBytes);
  cudaLaunchConfig_t config{};
  config.dynamicSmemBytes = SharedBytes;
  config.gridDim = dim3(static_cast<unsigned>(grid.x), static_cast<unsigned>(grid.y));
  config.blockDim = dim3(static_cast<unsigned>(threads));
  config.stream = stream;
  const cudaError_t status = cudaLaunchKernelEx(&config, Kernel, arguments...);
  if (status != cudaSuccess) throw Failure(std::string("a kernel's launch failed: ") + cudaGetErrorString(status));
}

// Whether every row of every matrix can be moved in aligned packs.
inline bool packable(std::initializer_list<Matrix> matrices) {
  return std::all_of(matrices.begin(), matrices.end(), [](const Matrix& matrix) {
    return reinterpret_cast<uintptr_t>(matrix.data) % (kPack * size_of(matrix.dtype)) == 0 &&
           matrix.columns % kPack == 0 && matrix.stride % kPack == 0;
  });
}

// Calls body<T>() with the element type.
template <typename Body>
void dispatch(DType dtype, Body body) {
  switch (dtype) {
    case DType::Float32:
      return body.template operator()<float>();
    case DType::Float16:
      return body.template operator()<__half>();
    case DType::BFloat16:
      return body.template operator()<__nv_bfloat16>();
    case DType::Fp8:
      throw std::logic_error("this kernel takes no FP8");
  }
}

// As above, for the 16-bit types that the tensor cores take.
template <typename Body>
void dispatch_16_bit(DType dtype, Body body) {
  if (dtype == DType::Float16) return body.template operator()<__half>();
  if (dtype == DType::BFloat16) return body.template operator()<__nv_bfloat16>();
  throw std::logic_error("this kernel takes 16-bit types alone");
}

// Calls body<T, N>() with the element type and the elements in a pack.
template <typename Body>
void dispatch(DType dtype, bool packed, Body body) {
  dispatch(dtype, [&]<typename T>() {
    if (packed) {
      body.template operator()<T, kPack>();
    } else {
      body.template operator()<T, 1>();
    }
  });
}

}  // namespace finetune::kernels
