#pragma once

#include "kernels/packed.h"
#include "ops/tensors.h"

// Frozen weights that another tool quantised. kernels/packed.h describes the formats.
namespace finetune::ops {

// Contiguous views of an arena, or of a model's files. A part that the format lacks is undefined.
struct Packed {
  static Packed take(Arena& arena, const kernels::PackedFormat& format, int64_t rows, int64_t columns);

  kernels::PackedFormat format;
  int64_t columns;
  Tensor codes;    // uint8 [rows, the bytes of a row]
  Tensor scales;   // [groups of rows, groups of columns], of the format's type. E8M0 is uint8
  Tensor zeros;    // uint8, like the scales
  Tensor index;    // int32 [columns]
  Tensor divisor;  // float32 [1]

  std::array<Tensor, 5> parts() const { return {codes, scales, zeros, index, divisor}; }
  kernels::PackedWeight for_kernel() const;
};

// By kernels::ScaleType.
inline constexpr std::array kScaleTypes = {at::kFloat, at::kHalf, at::kBFloat16, at::kFloat8_e4m3fn, at::kByte};

const kernels::BlockFormat& block_format(kernels::Packing packing);
// The weights of a row come in multiples of this.
int64_t column_multiple(const kernels::PackedFormat& format);

// Dequantises as many rows as `out` has, from `first_row` on.
void dequantise(const Packed& weight, const Tensor& out, int64_t first_row = 0);

// y = x weight', for a few tokens, without dequantising the weight into memory.
void multiply(const Tensor& x, const Packed& weight, const Tensor& y);

// The next two are in packed_reference.cpp, and run on any device.

// The reference implementation: those rows in float32.
Tensor unpacked_rows(const Packed& weight, RowRange rows);
// The first `count` codes of each row of bytes, which is a stream with its low bits first. The result is int32.
Tensor split_stream(const Tensor& bytes, int64_t bits, int64_t count);

// For checks: random codes, with scales that keep the weights within about 100. In packed_checks.cpp.
void make_up(const Packed& weight, at::Generator& generator);

}  // namespace finetune::ops
