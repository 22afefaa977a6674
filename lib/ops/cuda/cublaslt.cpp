#include <cublasLt.h>

#include <bit>

#include "ops/device.h"

// cuBLASLt is column-major, and so sees each of our matrices transposed: we ask for out' = op(b)' op(a)'.
namespace finetune::ops::cublaslt {
namespace {

constexpr int kSuggestions = 8;
constexpr size_t kFirstWithRowScales = 120900;

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw MachineError("cuBLASLt failed with {}. Run `finetune doctor`.", cublasLtGetStatusName(status));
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

// One matmul in cuBLASLt's descriptors, which are kept on the stack.
struct Problem {
  Problem(const Matmul& matmul, bool fast_accumulation)
      : matrices{matmul.b, matmul.a, matmul.addend.data != nullptr ? matmul.addend : matmul.out, matmul.out} {
    constexpr std::array kTypes = {CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF, CUDA_R_8F_E4M3};
    for (size_t i = 0; i < matrices.size(); ++i) {
      const Matmul::Operand& matrix = matrices[i];
      check(cublasLtMatrixLayoutInit(&layouts[i], kTypes[static_cast<size_t>(matrix.dtype)], matrix.columns,
                                     matrix.rows, matrix.stride));
      if (matmul.batch == 1) continue;
      const auto count = static_cast<int32_t>(matmul.batch);
      check(cublasLtMatrixLayoutSetAttribute(&layouts[i], CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, sizeof(count)));
      check(cublasLtMatrixLayoutSetAttribute(&layouts[i], CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                             &matrix.batch_stride, sizeof(matrix.batch_stride)));
    }
    check(cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    set(CUBLASLT_MATMUL_DESC_TRANSA, matmul.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, matmul.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (fast_accumulation) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
    if (matmul.row_scales == nullptr) return;
#if CUBLAS_VERSION >= 120900
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
#endif
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, matmul.column_scales);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, matmul.row_scales);
  }

  template <typename Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    check(cublasLtMatmulDescSetAttribute(&operation, attribute, static_cast<const void*>(&value), sizeof(Value)));
  }

  std::array<Matmul::Operand, 4> matrices;  // cuBLASLt's A, B, C and D
  std::array<cublasLtMatrixLayoutOpaque_t, 4> layouts{};
  cublasLtMatmulDescOpaque_t operation{};
};

cublasLtMatmulPreferenceOpaque_t preference_for(const Problem& problem, bool workspace) {
  cublasLtMatmulPreferenceOpaque_t preference{};
  check(cublasLtMatmulPreferenceInit(&preference));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, static_cast<uint64_t>(workspace ? kWorkspaceBytes : 0));
  // Split sums are joined in float32 and in order, so that results repeat.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, static_cast<uint32_t>(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(problem.matrices[0]));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(problem.matrices[1]));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(problem.matrices[2]));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(problem.matrices[3]));
  return preference;
}

template <typename Value = int32_t>
Value setting_of(const cublasLtMatmulAlgo_t& algorithm, cublasLtMatmulAlgoConfigAttributes_t attribute) {
  Value value = 0;
  size_t written = 0;
  check(cublasLtMatmulAlgoConfigGetAttribute(&algorithm, attribute, &value, sizeof(value), &written));
  return value;
}

Configuration configuration_of(const cublasLtMatmulAlgo_t& algorithm) {
  return {setting_of(algorithm, CUBLASLT_ALGO_CONFIG_ID),
          {setting_of(algorithm, CUBLASLT_ALGO_CONFIG_TILE_ID), setting_of(algorithm, CUBLASLT_ALGO_CONFIG_STAGES_ID),
           setting_of(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM),
           setting_of(algorithm, CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME),
           setting_of(algorithm, CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING),
           setting_of(algorithm, CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION),
           setting_of<uint16_t>(algorithm, CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID),
           setting_of<uint16_t>(algorithm, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID)}};
}

// From cuBLAS 12.6.3 on, algorithm 66 with split-K can give wrong results on sm_90 and later (NVIDIA's issue 6580689).
// Split-K is suggested for long sums with small results, which is just what an adapter's gradients are.
bool is_faulty(const cublasLtMatmulAlgo_t& algorithm) {
  const int32_t splits = setting_of(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM);
  return setting_of(algorithm, CUBLASLT_ALGO_CONFIG_ID) == 66 && splits != 0 && splits != 1;
}

}  // namespace

uint32_t alignment_of(const Matmul::Operand& matrix) {
  const uint64_t strides = (matrix.stride | matrix.batch_stride) * size_of(matrix.dtype);
  return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(matrix.data) | strides | 16U);
}

std::vector<Algorithm> suggest(const Matmul& matmul, Query query) {
  // The library that was loaded may be older than its header.
  if (matmul.row_scales != nullptr && std::min<size_t>(CUBLAS_VERSION, cublasLtGetVersion()) < kFirstWithRowScales)
    return {};
  Problem problem(matmul, query.fast_accumulation);
  cublasLtMatmulPreferenceOpaque_t preference = preference_for(problem, query.workspace);
  std::array<cublasLtMatmulHeuristicResult_t, kSuggestions> results{};
  int found = 0;
  auto& [a, b, c, d] = problem.layouts;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(handle(), &problem.operation, &a, &b, &c, &d,
                                                               &preference, kSuggestions, results.data(), &found);
  // A card without scales for each row may also call that mode an invalid value.
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || (status == CUBLAS_STATUS_INVALID_VALUE && matmul.row_scales != nullptr))
    return {};
  check(status);
  std::vector<Algorithm> algorithms;
  for (int i = 0; i < found; ++i) {
    const cublasLtMatmulAlgo_t& algorithm = results.at(i).algo;
    if (results.at(i).state != CUBLAS_STATUS_SUCCESS || is_faulty(algorithm)) continue;
    algorithms.push_back(
        {configuration_of(algorithm), std::bit_cast<std::array<uint64_t, 8>>(algorithm), query.fast_accumulation});
  }
  return algorithms;
}

bool run(const Matmul& matmul, const Algorithm& algorithm, void* workspace, kernels::Stream stream) {
  Problem problem(matmul, algorithm.fast_accumulation);
  const auto chosen = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm.data);
  const float beta = matmul.addend.data != nullptr ? 1 : 0;
  auto& [a, b, c, d] = problem.layouts;
  const auto data = [&](size_t index) { return problem.matrices.at(index).data; };
  const cublasStatus_t status =
      cublasLtMatmul(handle(), &problem.operation, &matmul.alpha, data(0), &a, data(1), &b, &beta, data(2), &c, data(3),
                     &d, &chosen, workspace, kWorkspaceBytes, stream);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE) return false;
  check(status);
  return true;
}

}  // namespace finetune::ops::cublaslt
