#include <ATen/ops/arange.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randperm.h>

#include "ops/check_cases.h"
#include "ops/packed.h"

namespace finetune::ops {
namespace {

// Every kind of code, scale and index.
std::vector<kernels::PackedFormat> sample_formats() {
  using enum kernels::ScaleType;
  using kernels::Packing;
  std::vector<kernels::PackedFormat> formats = {{Packing::Integers, true, 4, Float32, 1, 32, true, 1},
                                                {Packing::Integers, false, 4, Float16, 1, 96, true, 0},
                                                {Packing::Integers, false, 3, Float16, 1, 64, true, 0},
                                                {Packing::Integers, false, 2, BFloat16, 1, 16, false, 2},
                                                {Packing::Integers, false, 8, Float32, 1, 0, false, 128},
                                                {Packing::E2M1, false, 4, E4M3, 1, 16},
                                                {Packing::E2M1, false, 4, E8M0, 1, 32},
                                                {Packing::E4M3, false, 8, Float32, 4, 96},
                                                {Packing::Q4K, true}};
  for (const kernels::BlockFormat& block : kernels::kBlockFormats) formats.push_back({block.packing});
  return formats;
}

void packed_case(Inputs& in) {
  for (const kernels::PackedFormat& format : sample_formats()) {
    const int64_t width = round_up(std::min<int64_t>(in.columns, 528), column_multiple(format));
    Arena arena(in.device, 64 << 10);
    const Packed weight = Packed::take(arena, format, 6, width);
    make_up(weight, in.generator);
    dequantise(weight, in.output(5, width), 1);
    const int64_t tokens = std::min<int64_t>(in.rows, 10);
    multiply(in.matrix(tokens, width), weight, in.output(tokens, 6));
  }
}

}  // namespace

void make_up(const Packed& weight, at::Generator& generator) {
  const kernels::PackedFormat& format = weight.format;
  const auto random = [&](const Tensor& like, int64_t first, int64_t end) {
    return at::randint(first, end, like.sizes(), generator, at::kByte);
  };
  const Tensor codes = random(weight.codes, 0, 256);
  if (format.packing == kernels::Packing::E4M3) codes.bitwise_and_(0xF7);  // no NaN
  if (format.in_blocks()) {
    const kernels::BlockFormat& block = block_format(format.packing);
    const Tensor scales = codes.view({-1, block.bytes}).slice(1, block.scale_at, block.scale_at + 4);
    if (format.packing == kernels::Packing::Mxfp4) {
      scales.select(1, 0).bitwise_and_(7).add_(120);
    } else {
      scales.slice(1, 1, 4, 2).bitwise_and_(0x9F);  // the exponents of up to two float16s
    }
  } else if (format.scale_type == kernels::ScaleType::E8M0) {
    weight.scales.copy_(random(weight.scales, 120, 128));
  } else {
    weight.scales.copy_((at::rand(weight.scales.sizes(), generator) / 4).to(weight.scales.scalar_type()));
  }
  weight.codes.copy_(codes);
  if (weight.zeros.defined()) weight.zeros.copy_(random(weight.zeros, 0, 1 << format.bits));
  if (weight.divisor.defined()) weight.divisor.fill_(0.3);
  if (!format.indexed) return;
  const int64_t run = format.in_blocks() ? kernels::kPackedRun : 1;
  const Tensor order =
      (at::randperm(weight.columns / run, generator).mul(run).unsqueeze(1) + at::arange(run)).flatten();
  weight.index.copy_((format.in_blocks() ? order : order.div(format.group_columns, "floor")).to(at::kInt));
}

std::vector<KernelCase> packed_cases() { return {{"packed weights", packed_case}}; }

}  // namespace finetune::ops
