#include <cublasLt.h>

#include <array>
#include <bit>
#include <map>
#include <optional>

#include "kernels/common/launch.cuh"
#include "kernels/matmul.h"

#define FINETUNE_SCALES_ROWS(version) ((version) >= 120900)

// cuBLASLt is column-major, and so sees each of our matrices transposed: we ask for out' = op(b)' op(a)'.
namespace finetune::kernels {
namespace {

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("CUDA library cuBLASLt: ") + cublasLtGetStatusString(status));
}

// A process drives one GPU from one thread.
cublasLtHandle_t handle() {
  static cublasLtHandle_t created = [] {
    cublasLtHandle_t result = nullptr;
    check(cublasLtCreate(&result));
    return result;
  }();
  return created;
}

uint32_t alignment_of(const Matrix& matrix) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(matrix.data) | (matrix.stride * size_of(matrix.dtype)) | 16U;
  return 1U << std::countr_zero(bits);
}

// The description of one product, in cuBLASLt's terms. It lives on the stack.
class Problem {
 public:
  explicit Problem(const Matmul& product)
      : product_(product),
        matrices_{product.b, product.a, product.addend.data != nullptr ? product.addend : product.out, product.out} {
    constexpr std::array kTypes = {CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF, CUDA_R_8F_E4M3};
    for (size_t i = 0; i < matrices_.size(); ++i) {
      const Matrix& matrix = matrices_[i];
      check(cublasLtMatrixLayoutInit(&layouts_[i], kTypes[static_cast<size_t>(matrix.dtype)], matrix.columns,
                                     matrix.rows, matrix.stride));
    }
    check(cublasLtMatmulDescInit(&operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    set(CUBLASLT_MATMUL_DESC_TRANSA, product.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, product.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (product.row_scales != nullptr) {
#if FINETUNE_SCALES_ROWS(CUBLAS_VERSION)
      set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
#endif
      set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, product.column_scales);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, product.row_scales);
    }
  }

  using Shape = std::array<int64_t, 20>;

  Shape shape() const {
    Shape key{product_.transpose_a, product_.transpose_b, product_.row_scales != nullptr,
              product_.addend.data != nullptr};
    size_t next = 4;
    for (const Matrix& matrix : matrices_) {
      key[next++] = matrix.rows;
      key[next++] = matrix.columns;
      key[next++] = matrix.stride;
      key[next++] = (static_cast<int64_t>(matrix.dtype) * 32) + alignment_of(matrix);
    }
    return key;
  }

  std::optional<cublasLtMatmulAlgo_t> choose_algorithm() {
    cublasLtMatmulPreferenceOpaque_t preference{};
    check(cublasLtMatmulPreferenceInit(&preference));
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, static_cast<uint64_t>(kMatmulWorkspaceBytes));
    // Split sums are joined in float32 and in order, so that results repeat.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, static_cast<uint32_t>(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(matrices_[0]));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(matrices_[1]));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(matrices_[2]));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(matrices_[3]));

    cublasLtMatmulHeuristicResult_t result{};
    int found = 0;
    auto& [a, b, c, d] = layouts_;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle(), &operation_, &a, &b, &c, &d, &preference, 1, &result, &found);
    if (status != CUBLAS_STATUS_SUCCESS || found == 0) return std::nullopt;
    return result.algo;
  }

  void run(const cublasLtMatmulAlgo_t& algorithm, void* workspace, Stream stream) {
    const float beta = product_.addend.data != nullptr ? 1 : 0;
    auto& [a, b, c, d] = layouts_;
    check(cublasLtMatmul(handle(), &operation_, &product_.alpha, matrices_[0].data, &a, matrices_[1].data, &b, &beta,
                         matrices_[2].data, &c, matrices_[3].data, &d, &algorithm, workspace, kMatmulWorkspaceBytes,
                         stream));
  }

 private:
  template <typename Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    check(cublasLtMatmulDescSetAttribute(&operation_, attribute, static_cast<const void*>(&value), sizeof(Value)));
  }

  Matmul product_;
  std::array<Matrix, 4> matrices_;  // cuBLASLt's A, B, C and D
  std::array<cublasLtMatrixLayoutOpaque_t, 4> layouts_{};
  cublasLtMatmulDescOpaque_t operation_{};
};

}  // namespace

bool matmul(const Matmul& product, void* workspace, Stream stream) {
  // The library that was loaded may be older than its header.
  static const bool scales_rows = FINETUNE_SCALES_ROWS(std::min<size_t>(CUBLAS_VERSION, cublasLtGetVersion()));
  if (product.row_scales != nullptr && !scales_rows) return false;
  // Every layer repeats the same few shapes for each token count, and the pass budget bounds the token counts.
  static std::map<Problem::Shape, std::optional<cublasLtMatmulAlgo_t>> algorithms;
  Problem problem(product);
  const auto [entry, is_new] = algorithms.try_emplace(problem.shape());
  if (is_new) entry->second = problem.choose_algorithm();
  if (entry->second) problem.run(*entry->second, workspace, stream);
  return entry->second.has_value();
}

}  // namespace finetune::kernels
