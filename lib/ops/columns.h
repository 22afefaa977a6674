#pragma once

#include "ops/operand.h"

// DoRA's arithmetic, by LibTorch's own kernels on any device. Vectors are float32, with a value for each column.
namespace finetune::ops {

// norms = the length of each row of `weight`; gains = magnitudes / norms - 1.
void measure_gains(const Tensor& weight, const Tensor& magnitudes, const Tensor& norms, const Tensor& gains);

// out = x * factors
void scale_columns(const Tensor& x, const Tensor& factors, const Tensor& out);

// sums += the sum over the rows of a * b, divided by `divisors`. `a` is overwritten.
void add_column_dots(const Tensor& a, const Tensor& b, const Tensor& divisors, const Tensor& sums);

}  // namespace finetune::ops
