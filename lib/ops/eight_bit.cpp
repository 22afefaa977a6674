#include "ops/eight_bit.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/full_like.h>

#include "base/error.h"
#include "kernels/eight_bit.h"
#include "ops/dispatch.h"

namespace finetune::ops {

using kernels::kLargestInt8;

EightBit EightBit::take(Arena& arena, int64_t rows, int64_t columns) {
  return {arena.take({rows, columns}, at::kChar), arena.take({rows}, at::kFloat)};
}

void quantize(const Tensor& weight, const EightBit& out) {
  ensure(weight.sizes() == out.codes.sizes(), "a weight fills its codes");
  const auto kernel = [&](kernels::Stream stream) {
    kernels::quantize_eight_bit(matrix(weight), pointer<int8_t>(out.codes), pointer<float>(out.scales), stream);
  };
  const auto twin = [&](RowRange rows) {
    const Tensor values = rows(weight).to(at::kHalf).to(at::kFloat);
    const Tensor largest = rows(out.scales).copy_(values.abs().amax(1)).clamp_min(1e-30).unsqueeze(1);
    rows(out.codes).copy_(values.mul_(at::full_like(largest, kLargestInt8).div_(largest)).round_());
  };
  dispatch_rows("8-bit quantisation", out.codes, kernel, {}, twin, out.scales);
}

void expand(const EightBit& weight, const Tensor& out) {
  ensure(weight.codes.sizes() == out.sizes(), "a weight fills its expansion");
  const auto kernel = [&](kernels::Stream stream) {
    kernels::expand_eight_bit(pointer<int8_t>(weight.codes), pointer<float>(weight.scales), matrix(out), stream);
  };
  const auto cpu = [&] {
    simd::cpu().expand_eight_bit(pointer<int8_t>(weight.codes), pointer<float>(weight.scales), matrix(out));
  };
  dispatch_rows("8-bit expansion", out, kernel, cpu, [&](RowRange rows) {
    rows(out).copy_(rows(weight.codes) * (rows(weight.scales) / kLargestInt8).unsqueeze(1));
  });
}

}  // namespace finetune::ops
