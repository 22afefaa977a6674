#pragma once

#include "ops/operand.h"

namespace finetune::ops {

// out = alpha * a b + addend, summed in float32. `a` and `b` may be transposed views, and `out` may be float32 when
// they are not. `addend` may be undefined, or `out`.
void matmul(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& addend = {}, double alpha = 1);

// The same for a's FP8 copy and the transpose of an FP8 `weight`: [out's columns, a's columns].
void matmul_fp8(const Operand& a, const Tensor& weight, const Tensor& out, const Tensor& addend, double alpha);

// What products keep allocated on a GPU.
int64_t matmul_workspace_bytes();

}  // namespace finetune::ops
