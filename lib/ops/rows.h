#pragma once

#include "ops/operand.h"

// Moving rows about. LibTorch's own kernels do most of it.
namespace finetune::ops {

void copy(const Tensor& from, const Tensor& to);
void clear(const Tensor& tensor);
// to += addend, broadcast.
void add(const Tensor& addend, const Tensor& to);
void scale(const Tensor& tensor, double factor);

// to[i] = from[index[i]]
void gather_rows(const Tensor& from, const Tensor& index, const Tensor& to);
// to[index[i]] = from[i]
void scatter_rows(const Tensor& from, const Tensor& index, const Tensor& to);

// to[index[i]] += factor * from[i], for a float32 `to`. `room` is a float32 tensor of from's shape.
void add_to_rows(const Tensor& from, const Tensor& index, double factor, const Tensor& room, const Tensor& to);

// Fills the operand's FP8 copy, if it has one.
void cast_to_fp8(const Operand& operand);

}  // namespace finetune::ops
