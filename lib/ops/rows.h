#pragma once

#include "ops/operand.h"

namespace finetune::ops {

// Moving rows about. LibTorch's own kernels do most of it.

void copy(const Tensor& from, const Tensor& to);
void clear(const Tensor& tensor);
// to += addend, broadcast.
void add(const Tensor& addend, const Tensor& to);
void scale(const Tensor& tensor, double factor);
// Each row by its own factor. Without factors it does nothing.
void scale_rows(const Tensor& tensor, const Tensor& factors);

// to[i] = from[index[i]]
void gather_rows(const Tensor& from, const Tensor& index, const Tensor& to);
// to[:, i] = from[:, index[i]], for a contiguous `to`
void gather_columns(const Tensor& from, const Tensor& index, const Tensor& to);
// to[index[i]] = from[i]
void scatter_rows(const Tensor& from, const Tensor& index, const Tensor& to);
// to[index[i]] += from[i], where indices may repeat
void scatter_add_rows(const Tensor& from, const Tensor& index, const Tensor& to);

// to[index[i]] += factor * from[i], for a float32 `to`. `room` is a float32 tensor of from's shape.
void add_to_rows(const Tensor& from, const Tensor& index, double factor, const Tensor& room, const Tensor& to);

// Fills the operand's FP8 copy, if it has one.
void cast_to_fp8(const Operand& operand);

// DoRA's arithmetic, by LibTorch's own kernels on any device. Vectors are float32, with a value for each column.

// norms = the length of each row of `weight`; gains = magnitudes / norms - 1.
void measure_gains(const Tensor& weight, const Tensor& magnitudes, const Tensor& norms, const Tensor& gains);

// out = x * factors
void scale_columns(const Tensor& x, const Tensor& factors, const Tensor& out);

// sums += the sum over the rows of a * b, divided by `divisors`. `a` is overwritten.
void add_column_dots(const Tensor& a, const Tensor& b, const Tensor& divisors, const Tensor& sums);

}  // namespace finetune::ops
