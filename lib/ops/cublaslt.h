#pragma once

#include <array>
#include <vector>

#include "kernels/types.h"

// cuBLASLt, on raw memory. cuda/ has it, and cpu/ stands in for it.
namespace finetune::ops::cublaslt {

constexpr int64_t kWorkspaceBytes = 32 << 20;

// out = alpha * op(a) op(b) + addend, summed in float32, for each of `batch` sets of matrices.
struct Matmul {
  struct Operand : kernels::Matrix {
    int64_t batch_stride = 0;
  };

  Operand a;
  bool transpose_a;
  Operand b;
  bool transpose_b;
  Operand addend;  // optional, and may be `out`
  Operand out;
  int64_t batch;
  float alpha;
  // Both or neither, for FP8: a factor for each row of `out`, and one for each column.
  const float* row_scales;
  const float* column_scales;
};

struct Algorithm {
  int id;                        // of the family of kernels, which has many configurations
  std::array<uint64_t, 8> data;  // valid for one version of the library, on one kind of card
};

// In bytes, up to 16.
uint32_t alignment_of(const Matmul::Operand& matrix);

// The library's few best, in its order, less those that are known to be faulty. None if this GPU cannot do the matmul.
std::vector<Algorithm> suggest(const Matmul& matmul);

// False, with nothing done, if the algorithm does not suit this matmul.
bool run(const Matmul& matmul, const Algorithm& algorithm, void* workspace, kernels::Stream stream);

}  // namespace finetune::ops::cublaslt
