#pragma once

#include "kernels/types.h"

namespace finetune::kernels {

// A row is normalised in groups of `width` columns: the whole row, or each head. FP8 output needs a single group.
struct Norm {
  const float* weight;  // [columns]
  int64_t width;
  float eps;
};

// sum = x + branch; out = rms_norm(sum). `branch` may be absent, and then `sum` too. `out` may be `x`.
void add_rms_norm(const Matrix& x, const Matrix& branch, const Norm& norm, const Matrix& sum, const Matrix& out,
                  const Fp8Rows& fp8, Stream stream);

// dx = the gradient of rms_norm at x, plus what dx held if `accumulate`. `dx` may be `dy`.
void rms_norm_backward(const Matrix& dy, const Matrix& x, const Norm& norm, bool accumulate, const Matrix& dx,
                       const Fp8Rows& fp8, Stream stream);

}  // namespace finetune::kernels
