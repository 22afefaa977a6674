#include "ops/packed.h"

#include "ops/dispatch.h"

namespace finetune::ops {
namespace {

using kernels::PackedFormat;

// With the sizes of the groups that are the whole matrix.
PackedFormat with_whole_groups(PackedFormat format, int64_t rows, int64_t columns) {
  if (format.group_rows == 0) format.group_rows = static_cast<int>(rows);
  if (format.group_columns == 0) format.group_columns = static_cast<int>(columns);
  return format;
}

// The reference implementation has several int32 temporaries for each weight.
int64_t rows_unpacked_at_once(const Packed& weight) {
  return reference_block_rows(weight.codes.device().type(), 4 * weight.columns);
}

}  // namespace

const kernels::BlockFormat& block_format(kernels::Packing packing) {
  return kernels::kBlockFormats.at(static_cast<size_t>(packing));
}

int64_t column_multiple(const PackedFormat& format) {
  return format.in_blocks() ? block_format(format.packing).weights : kernels::kPackedRun;
}

Packed Packed::take(Arena& arena, const PackedFormat& format, int64_t rows, int64_t columns) {
  ensure(columns % column_multiple(format) == 0, "a packed row has whole runs and blocks");
  ensure(!format.indexed || format.in_blocks() || format.scale_type == kernels::ScaleType::Float32,
         "scattered groups have float32 scales");
  Packed weight{with_whole_groups(format, rows, columns), columns};
  if (format.in_blocks()) {
    const kernels::BlockFormat& block = block_format(format.packing);
    weight.codes = arena.take({rows, columns / block.weights * block.bytes}, at::kByte);
  } else {
    const std::array groups = {ceil_div(rows, weight.format.group_rows),
                               ceil_div(columns, weight.format.group_columns)};
    weight.codes = arena.take({rows, columns / 8 * format.bits}, at::kByte);
    weight.scales = arena.take(groups, kScaleTypes.at(static_cast<size_t>(format.scale_type)));
    if (format.has_zeros) weight.zeros = arena.take(groups, at::kByte);
    if (format.scale_type == kernels::ScaleType::E4M3) weight.divisor = arena.take({1}, at::kFloat);
  }
  if (format.indexed) weight.index = arena.take({columns}, at::kInt);
  return weight;
}

kernels::PackedWeight Packed::for_kernel() const {
  const auto bytes = [](const Tensor& part) {
    return part.defined() ? static_cast<const uint8_t*>(part.const_data_ptr()) : nullptr;
  };
  return {format,
          static_cast<int>(codes.size(1)),
          scales.defined() ? static_cast<int>(scales.size(1)) : 0,
          bytes(codes),
          bytes(scales),
          bytes(zeros),
          bytes(index),
          bytes(divisor)};
}

void dequantise(const Packed& weight, const Tensor& out, int64_t first_row) {
  ensure(out.size(1) == weight.columns && first_row + out.size(0) <= weight.codes.size(0),
         "a weight fills its dequantised matrix");
  dispatch("packed dequantisation", {out}, bind_kernel(kernels::dequantise_packed, weight, first_row, out),
           bind_kernel(simd::cpu().dequantise_packed, weight, first_row, out), [&] {
             for_chunks(out.size(0), rows_unpacked_at_once(weight), [&](RowRange rows) {
               rows(out).copy_(unpacked_rows(weight, {first_row + rows.first, rows.count}));
             });
           });
}

void multiply(const Tensor& x, const Packed& weight, const Tensor& y) {
  ensure(x.size(1) == weight.columns && y.size(1) == weight.codes.size(0) && x.size(0) == y.size(0),
         "a matmul's shapes agree");
  dispatch("the packed matmul", {y}, bind_kernel(kernels::packed_matmul, x, weight, y),
           bind_kernel(simd::cpu().packed_matmul, x, weight, y), [&] {
             for_chunks(y.size(1), rows_unpacked_at_once(weight), [&](RowRange outs) {
               outs(y.t()).copy_(unpacked_rows(weight, outs).mm(x.to(at::kFloat).t()));
             });
           });
}

}  // namespace finetune::ops
