#pragma once

#include "ops/cublaslt.h"
#include "ops/operand.h"

namespace finetune::ops {

// out = alpha * a b + addend, summed in float32. `a` and `b` may be transposed views, and `out` may be wider than they
// are. `addend` may be undefined, or `out`. With three dimensions, the first is a batch.
// In FP8, `a` is row-major and `b` is transposed. On a CPU, their types may differ.
void matmul(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& addend = {}, double alpha = 1);

// The same for a's FP8 copy times its scales. Only sm_90 can apply a scale for each row within a matmul: on any other
// device this does nothing, and gives false.
bool try_scaled_matmul(const Operand& a, const Tensor& b, const Tensor& out, const Tensor& addend, double alpha);

// Takes what matmuls keep allocated on a GPU, which they would else do at the first.
void reserve_matmul_workspace(at::Device device);
int64_t matmul_workspace_bytes();

// One matmul, as its kernel and its twin take it.
struct MatmulCall {
  Tensor a;
  Tensor b;
  Tensor out;
  Tensor addend;
  double alpha = 1;
  Tensor row_scales;

  MatmulCall of_batch(int64_t index) const;
  cublaslt::Matmul for_cublaslt() const;
  void* workspace() const;
  // Without the row scales. `a` and `b` may differ in type.
  void run_twin() const;
};

}  // namespace finetune::ops
