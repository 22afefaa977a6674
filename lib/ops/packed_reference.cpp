#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include "ops/packed.h"

// What each packed format means, in whole tensors. The kernels get the same values run by run.
namespace finetune::ops {
namespace {

using kernels::Packing;

Tensor counting(int64_t count, const Tensor& beside) { return at::arange(count, beside.options().dtype(at::kInt)); }

Tensor picked(std::initializer_list<float> values, const Tensor& codes) {
  return at::tensor(values).to(codes.device()).index_select(0, codes.flatten()).view(codes.sizes());
}

Tensor e2m1_values(const Tensor& codes) {
  return picked({0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6}, codes);
}

Tensor non_linear_values(const Tensor& codes) {
  return picked({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}, codes);
}

// The byte is a float32's exponent, and 0 stands for a subnormal. On a GPU, exp2 would be compiled at run time.
Tensor e8m0_values(const Tensor& bytes) { return (bytes.to(at::kInt) * (1 << 23)).clamp_min(1 << 22).view(at::kFloat); }

// ggml's blocks, one to a row. Every result is [blocks, some count].
struct Blocks {
  Tensor bytes;

  Tensor as(at::ScalarType type, int64_t first, int64_t count) const {
    return bytes.narrow(1, first, count).clone(at::MemoryFormat::Contiguous).view(type);
  }
  Tensor half(int64_t first) const { return as(at::kHalf, first, 2).to(at::kFloat); }

  // Each span of bytes gives its bytes' lowest fields, then their next fields, and so on.
  Tensor fields(int64_t first, int64_t count, int64_t bits, int64_t span) const {
    const Tensor spans = bytes.narrow(1, first, count).to(at::kInt).view({bytes.size(0), -1, 1, span});
    const Tensor shifts = (counting(8 / bits, bytes) * bits).unsqueeze(1);
    return spans.bitwise_right_shift(shifts).bitwise_and((1 << bits) - 1).flatten(1);
  }

  // Q4_K's and Q5_K's eight 6-bit scales, or their minimums.
  Tensor six_bits(int64_t which) const {
    const Tensor early = as(at::kByte, 4 + (4 * which), 4).to(at::kInt);
    const Tensor late = fields(12, 4, 4, 4).narrow(1, 4 * which, 4);
    return at::cat({early.bitwise_and(63), late + (early.bitwise_right_shift(6) * 16)}, 1);
  }
};

// Each of the scales and minimums serves an equal share of a block's values.
Tensor scaled_by_shares(const Tensor& values, const Tensor& scales, const Tensor& minimums = {}) {
  Tensor shares = values.view({values.size(0), scales.size(1), -1}) * scales.unsqueeze(2);
  return minimums.defined() ? shares.sub_(minimums.unsqueeze(2)) : shares;
}

Tensor block_values(Packing packing, const Blocks& blocks) {
  const auto nibbles = [&](int64_t first) { return blocks.fields(first, 16, 4, 16); };
  const auto five_bits = [&](int64_t first) { return nibbles(first + 4) + (16 * blocks.fields(first, 4, 1, 1)); };
  const auto with_six_bits = [&](const Tensor& codes) {
    return scaled_by_shares(codes, blocks.half(0) * blocks.six_bits(0), blocks.half(2) * blocks.six_bits(1));
  };
  switch (packing) {
    case Packing::Q4_0:
      return (nibbles(2) - 8) * blocks.half(0);
    case Packing::Q4_1:
      return (nibbles(4) * blocks.half(0)) + blocks.half(2);
    case Packing::Q5_0:
      return (five_bits(2) - 16) * blocks.half(0);
    case Packing::Q5_1:
      return (five_bits(4) * blocks.half(0)) + blocks.half(2);
    case Packing::Q8_0:
      return blocks.as(at::kChar, 2, 32) * blocks.half(0);
    case Packing::Iq4Nl:
      return non_linear_values(nibbles(2)) * blocks.half(0);
    case Packing::Mxfp4:
      return e2m1_values(nibbles(1)) * e8m0_values(blocks.as(at::kByte, 0, 1));
    case Packing::Q2K: {
      const std::vector<Tensor> halves = blocks.fields(0, 16, 4, 16).chunk(2, 1);
      return scaled_by_shares(blocks.fields(16, 64, 2, 32), blocks.half(80) * halves[0], blocks.half(82) * halves[1]);
    }
    case Packing::Q3K:
      return scaled_by_shares(
          blocks.fields(32, 64, 2, 32) + (4 * blocks.fields(0, 32, 1, 32)) - 4,
          blocks.half(108) * (blocks.fields(96, 8, 4, 8) + (16 * blocks.fields(104, 4, 2, 4)) - 32));
    case Packing::Q4K:
      return with_six_bits(blocks.fields(16, 128, 4, 32));
    case Packing::Q5K:
      return with_six_bits(blocks.fields(48, 128, 4, 32) + (16 * blocks.fields(16, 32, 1, 32)));
    case Packing::Q6K:
      return scaled_by_shares(blocks.fields(0, 128, 4, 64) + (16 * blocks.fields(128, 64, 2, 32)) - 32,
                              blocks.half(208) * blocks.as(at::kChar, 192, 16));
    default:
      return scaled_by_shares(non_linear_values(blocks.fields(8, 128, 4, 16)),
                              blocks.half(0) * (blocks.fields(4, 4, 4, 1) + (16 * blocks.fields(2, 2, 2, 1)) - 32));
  }
}

Tensor grouped_values(const Packed& weight, RowRange rows) {
  const kernels::PackedFormat& format = weight.format;
  const Tensor bytes = rows(weight.codes);
  const Tensor of_rows = (counting(rows.count, bytes) + rows.first).div(format.group_rows, "floor");
  const Tensor of_columns =
      format.indexed ? weight.index : counting(weight.columns, bytes).div(format.group_columns, "floor");

  Tensor scales = weight.scales.index_select(0, of_rows);
  scales = format.scale_type == kernels::ScaleType::E8M0 ? e8m0_values(scales) : scales.to(at::kFloat);
  if (weight.divisor.defined()) scales = scales / weight.divisor;
  scales = scales.index_select(1, of_columns);

  if (format.packing == Packing::E4M3) return bytes.view(at::kFloat8_e4m3fn).to(at::kFloat) * scales;
  const Tensor codes = split_stream(bytes, format.bits, weight.columns);
  if (format.packing == Packing::E2M1) return e2m1_values(codes) * scales;
  if (format.has_zeros) codes.sub_(weight.zeros.index_select(0, of_rows).index_select(1, of_columns));
  return codes.sub_(format.zero) * scales;
}

}  // namespace

// A code lies within two neighbouring bytes.
Tensor split_stream(const Tensor& bytes, int64_t bits, int64_t count) {
  const Tensor starts = counting(count, bytes) * bits;
  const Tensor first = starts.bitwise_right_shift(3);
  const Tensor second = (first + 1).clamp_max(bytes.size(1) - 1);
  const Tensor pairs = bytes.index_select(1, second).to(at::kInt).mul_(256).add_(bytes.index_select(1, first));
  return pairs.bitwise_right_shift_(starts.bitwise_and(7)).bitwise_and_((1 << bits) - 1);
}

Tensor unpacked_rows(const Packed& weight, RowRange rows) {
  if (!weight.format.in_blocks()) return grouped_values(weight, rows);
  const Blocks blocks{rows(weight.codes).view({-1, block_format(weight.format.packing).bytes})};
  const Tensor values = block_values(weight.format.packing, blocks).view({rows.count, weight.columns});
  return weight.format.indexed ? values.index_select(1, weight.index) : values;
}

}  // namespace finetune::ops
