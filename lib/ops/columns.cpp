#include "ops/columns.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/mul.h>

namespace finetune::ops {

void measure_gains(const Tensor& weight, const Tensor& magnitudes, const Tensor& norms, const Tensor& gains) {
  if (weight.is_meta()) return;
  norms.copy_(at::linalg_vector_norm(weight, 2, 1, /*keepdim=*/false, at::kFloat)).clamp_min_(1e-30);
  gains.copy_(magnitudes).div_(norms).sub_(1);
}

void scale_columns(const Tensor& x, const Tensor& factors, const Tensor& out) {
  Tensor result = out;
  if (!out.is_meta()) at::mul_out(result, x, factors);
}

void add_column_dots(const Tensor& a, const Tensor& b, const Tensor& divisors, const Tensor& sums) {
  if (!a.is_meta()) sums.addcdiv_(a.mul_(b).sum(0, /*keepdim=*/false, at::kFloat), divisors);
}

}  // namespace finetune::ops
