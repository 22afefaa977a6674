#include "ops/matmul_algorithms.h"

#include <algorithm>
#include <bit>

namespace finetune::ops {
namespace {

using cublaslt::Algorithm;
using cublaslt::Matmul;

int64_t next_power_of_two(int64_t size) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size))); }

// Only attention has batches. Its keys come in multiples of 256, which can grow without a change of alignment.
Matmul largest_batched(Matmul matmul) {
  for (Matmul::Operand* matrix : {&matmul.a, &matmul.b, &matmul.addend, &matmul.out}) {
    for (int64_t* size : {&matrix->rows, &matrix->columns, &matrix->stride}) {
      if (*size > 0 && *size % 256 == 0) *size = next_power_of_two(*size);
    }
    matrix->batch_stride = std::max(matrix->batch_stride, matrix->rows * matrix->stride);
  }
  return matmul;
}

// The tokens are the rows of `a` as it is stored: those of the result, or else the terms of each sum.
// They are never a contiguous extent, so their number has no bearing on alignment.
bool has_tokens(const Matmul& matmul) { return matmul.batch == 1 && !(matmul.transpose_a && matmul.transpose_b); }

Matmul with_tokens(Matmul matmul, int64_t tokens) {
  matmul.a.rows = tokens;
  if (matmul.transpose_a) {
    matmul.b.rows = tokens;
  } else {
    matmul.out.rows = tokens;
    if (matmul.addend.data != nullptr) matmul.addend.rows = tokens;
  }
  return matmul;
}

Matmul largest_of_kind(const Matmul& matmul) {
  if (has_tokens(matmul)) return with_tokens(matmul, next_power_of_two(matmul.a.rows));
  return matmul.batch > 1 ? largest_batched(matmul) : matmul;
}

}  // namespace

MatmulAlgorithms& MatmulAlgorithms::of_process() {
  static MatmulAlgorithms algorithms;
  return algorithms;
}

MatmulAlgorithms::Kind MatmulAlgorithms::kind_of(const Matmul& matmul) {
  const Matmul largest = largest_of_kind(matmul);
  Kind kind{largest.transpose_a, largest.transpose_b, largest.row_scales != nullptr, largest.batch,
            largest.addend.data == largest.out.data};
  size_t next = 5;
  for (const Matmul::Operand& matrix : {largest.a, largest.b, largest.addend, largest.out}) {
    kind[next++] = matrix.rows;
    kind[next++] = matrix.columns;
    kind[next++] = matrix.stride;
    kind[next++] = (static_cast<int64_t>(matrix.dtype) * 32) + cublaslt::alignment_of(matrix);
  }
  return kind;
}

std::vector<Algorithm>& MatmulAlgorithms::candidates(const Matmul& matmul) {
  const Kind kind = kind_of(matmul);
  auto found = by_kind.find(kind);
  if (found == by_kind.end()) {
    const Matmul largest = largest_of_kind(matmul);
    found = by_kind.emplace(kind, cublaslt::suggest(largest)).first;
    // The last chunk of some later pass will have fewer tokens, so the first pass asks for those kinds too.
    if (has_tokens(largest) && largest.a.rows > 1) candidates(with_tokens(largest, largest.a.rows / 2));
  }
  std::erase_if(found->second, [&](const Algorithm& algorithm) { return banned.contains(algorithm.id); });
  return found->second;
}

bool MatmulAlgorithms::run(const Matmul& matmul, void* workspace, kernels::Stream stream) {
  const auto runs = [&](const Algorithm& algorithm) {
    return !banned.contains(algorithm.id) && cublaslt::run(matmul, algorithm, workspace, stream);
  };
  if (std::ranges::any_of(candidates(matmul), runs)) return true;
  // An algorithm may refuse fewer tokens than it was suggested for. Scales by row have another route.
  return matmul.row_scales == nullptr && std::ranges::any_of(cublaslt::suggest(matmul), runs);
}

}  // namespace finetune::ops
