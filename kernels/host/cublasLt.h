#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <cstring>

// The part of cuBLASLt that matmul.cu uses, as plain column-major loops, to check how products are described to it.

#define CUBLAS_VERSION 130000  // NOLINT(modernize-macro-to-enum): the preprocessor reads it

enum cublasStatus_t { CUBLAS_STATUS_SUCCESS, CUBLAS_STATUS_INVALID_VALUE };
enum cudaDataType { CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF, CUDA_R_8F_E4M3 };
enum cublasOperation_t { CUBLAS_OP_N, CUBLAS_OP_T };
enum { CUBLAS_COMPUTE_32F, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE };
enum cublasLtMatmulDescAttributes_t {
  CUBLASLT_MATMUL_DESC_TRANSA,
  CUBLASLT_MATMUL_DESC_TRANSB,
  CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
  CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
  CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
  CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
};
enum cublasLtMatmulPreferenceAttributes_t {
  CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
  CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
};

using cublasLtHandle_t = void*;
struct cublasLtMatmulPreferenceOpaque_t {};
struct cublasLtMatmulAlgo_t {};
struct cublasLtMatmulHeuristicResult_t {
  cublasLtMatmulAlgo_t algo;
};

struct cublasLtMatmulDescOpaque_t {
  cublasOperation_t transpose_a;
  cublasOperation_t transpose_b;
  const float* scales_a;
  const float* scales_b;
};

struct cublasLtMatrixLayoutOpaque_t {
  cudaDataType type;
  int64_t rows;
  int64_t columns;
  int64_t leading;

  // Calls body with a reference to the element.
  template <typename Body>
  void at(const void* data, int64_t row, int64_t column, Body body) const {
    void* start = const_cast<void*>(data);
    const int64_t index = (column * leading) + row;
    if (type == CUDA_R_32F) body(static_cast<float*>(start)[index]);
    if (type == CUDA_R_16F) body(static_cast<__half*>(start)[index]);
    if (type == CUDA_R_16BF) body(static_cast<__nv_bfloat16*>(start)[index]);
    if (type == CUDA_R_8F_E4M3) body(static_cast<__nv_fp8_e4m3*>(start)[index]);
  }

  float read(const void* data, int64_t row, int64_t column, bool transposed = false) const {
    float value = 0;
    at(data, transposed ? column : row, transposed ? row : column,
       [&](auto element) { value = static_cast<float>(element); });
    return value;
  }
};
using cublasLtMatrixLayout_t = cublasLtMatrixLayoutOpaque_t*;

inline size_t cublasLtGetVersion() { return CUBLAS_VERSION; }
inline const char* cublasLtGetStatusString(cublasStatus_t) { return "invalid value"; }
inline cublasStatus_t cublasLtCreate(cublasLtHandle_t*) { return CUBLAS_STATUS_SUCCESS; }
inline cublasStatus_t cublasLtMatmulDescInit(void*, int, cudaDataType) { return CUBLAS_STATUS_SUCCESS; }
inline cublasStatus_t cublasLtMatmulPreferenceInit(void*) { return CUBLAS_STATUS_SUCCESS; }
inline cublasStatus_t cublasLtMatmulPreferenceSetAttribute(void*, int, const void*, size_t) {
  return CUBLAS_STATUS_SUCCESS;
}

inline cublasStatus_t cublasLtMatrixLayoutInit(cublasLtMatrixLayout_t layout, cudaDataType type, int64_t rows,
                                               int64_t columns, int64_t leading) {
  *layout = {type, rows, columns, leading};
  return leading >= rows ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

inline cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDescOpaque_t* operation, int attribute,
                                                     const void* value, size_t size) {
  void* field = nullptr;
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSA) field = &operation->transpose_a;
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSB) field = &operation->transpose_b;
  if (attribute == CUBLASLT_MATMUL_DESC_A_SCALE_POINTER) field = static_cast<void*>(&operation->scales_a);
  if (attribute == CUBLASLT_MATMUL_DESC_B_SCALE_POINTER) field = static_cast<void*>(&operation->scales_b);
  if (field != nullptr) std::memcpy(field, value, size);
  return CUBLAS_STATUS_SUCCESS;
}

// FP8 needs A transposed and B not. Scale vectors are refused for an odd n, so that tests reach both routes.
inline cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, const cublasLtMatmulDescOpaque_t* operation,
                                                     cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t,
                                                     cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d, void*, int,
                                                     cublasLtMatmulHeuristicResult_t*, int* found) {
  const bool fp8_order = operation->transpose_a == CUBLAS_OP_T && operation->transpose_b == CUBLAS_OP_N;
  *found = (a->type != CUDA_R_8F_E4M3 || fp8_order) && (operation->scales_a == nullptr || d->columns % 2 == 0) ? 1 : 0;
  return CUBLAS_STATUS_SUCCESS;
}

inline cublasStatus_t cublasLtMatmul(cublasLtHandle_t, const cublasLtMatmulDescOpaque_t* operation, const float* alpha,
                                     const void* a_data, cublasLtMatrixLayout_t a, const void* b_data,
                                     cublasLtMatrixLayout_t b, const float* beta, const void* c_data,
                                     cublasLtMatrixLayout_t c, void* d_data, cublasLtMatrixLayout_t d,
                                     const cublasLtMatmulAlgo_t*, void*, size_t, CUstream_st*) {
  const bool transpose_a = operation->transpose_a == CUBLAS_OP_T;
  const bool transpose_b = operation->transpose_b == CUBLAS_OP_T;
  const int64_t depth = transpose_a ? a->rows : a->columns;
  if (a->rows * a->columns != d->rows * depth || b->rows * b->columns != depth * d->columns || c->type != d->type) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  for (int64_t j = 0; j < d->columns; ++j) {
    for (int64_t i = 0; i < d->rows; ++i) {
      float sum = 0;
      for (int64_t k = 0; k < depth; ++k)
        sum += a->read(a_data, i, k, transpose_a) * b->read(b_data, k, j, transpose_b);
      if (operation->scales_a != nullptr) sum *= operation->scales_a[i] * operation->scales_b[j];
      sum = (*alpha * sum) + (*beta == 0 ? 0 : *beta * c->read(c_data, i, j));
      d->at(d_data, i, j, [&]<typename T>(T& element) { element = static_cast<T>(sum); });
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}
