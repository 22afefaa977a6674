#pragma once

#include <cstdint>

struct CUstream_st;

// Kernels take raw memory and a stream. They compute in float32, whatever the stored type.
namespace finetune::kernels {

using Stream = CUstream_st*;

enum class DType { Float32, Float16, BFloat16, Fp8 };

constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::Fp8) return 1;
  return dtype == DType::Float32 ? 4 : 2;
}

// Row-major. An optional argument is absent when its data is null.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::Float32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;  // elements from one row to the next
};

constexpr float kLargestFp8 = 448;  // E4M3

// An FP8 copy that a kernel writes beside its result, for the next matmul: row = data[row] * scales[row].
struct Fp8Rows {
  void* data = nullptr;  // contiguous
  float* scales = nullptr;
};

}  // namespace finetune::kernels
