#include "ops/quantised.h"

#include <ATen/Parallel.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include "kernels/eight_bit.h"
#include "ops/dispatch.h"

namespace finetune::ops {
namespace {

using kernels::kBlockSize;
using kernels::kLargestInt8;
using kernels::kScaleGroup;

constexpr int64_t kBlocksPerTask = 256;

// [groups, size], with zeros after the end.
Tensor in_groups(const Tensor& values, int64_t size) {
  return at::constant_pad_nd(values, {0, round_up(values.numel(), size) - values.numel()}).view({-1, size});
}

// A loop, since table look-ups in ATen are several times slower. A GPU's weight is quantised on the host.
void quantize_reference(const Tensor& weight, const FourBit& out, const Tensor& absmax) {
  if (weight.is_cuda()) {
    const FourBit on_host{out.codebook, at::empty(out.codes.sizes(), at::kByte), at::empty(absmax.sizes(), at::kFloat)};
    quantize_reference(weight.cpu(), on_host, on_host.absmax);
    out.codes.copy_(on_host.codes);
    absmax.copy_(on_host.absmax);
    return;
  }
  const Tensor flat = weight.to(at::kFloat).flatten();
  const float* values = pointer<float>(flat);
  auto* codes = pointer<uint8_t>(out.codes);
  auto* scales = pointer<float>(absmax);
  const kernels::Codebook book = *out.codebook;
  at::parallel_for(0, absmax.numel(), kBlocksPerTask, [=, count = flat.numel()](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const int64_t first = block * kBlockSize;
      const int64_t size = std::min<int64_t>(kBlockSize, count - first);
      std::array<float, kBlockSize> x{};
      std::copy_n(values + first, size, x.begin());
      float largest = 0;
      for (const float value : x) largest = std::max(largest, std::isnan(value) ? INFINITY : std::abs(value));
      scales[block] = largest;
      for (float& value : x) value *= 1 / std::max(largest, 1e-38F);

      std::array<uint32_t, kBlockSize> above{};
      for (const float threshold : book.thresholds) {
        for (int i = 0; i < kBlockSize; ++i) above[i] += x[i] > threshold ? 1 : 0;
      }
      const auto code = [&](int64_t i) { return (book.codes >> (4 * above[i])) & 15U; };
      for (int64_t i = 0; i < size; i += 2) codes[(first + i) / 2] = (code(i) << 4U) | code(i + 1);
    }
  });
}

Tensor midpoints(const Tensor& edges) { return (edges.slice(0, 0, -1) + edges.slice(0, 1)) / 2; }

// The 256 values that a quantised scale can take: bitsandbytes' dynamic map. On the CPU.
Tensor make_scale_levels() {
  std::vector<Tensor> parts = {at::zeros({1}), at::ones({1})};
  for (int decade = 0; decade < 7; ++decade) {
    const Tensor middles = midpoints(at::linspace(0.1, 1, (1 << decade) + 1)) * std::pow(10.0, decade - 6);
    parts.insert(parts.end(), {middles, -middles});
  }
  return std::get<0>(at::cat(parts).sort());
}

void quantize_scales_reference(const Tensor& absmax, const FourBit& out) {
  const Tensor groups = in_groups(absmax - out.offset, kScaleGroup);
  out.group_absmax.copy_(groups.abs().amax(1));
  const Tensor scaled = groups * out.group_absmax.clamp_min(1e-38).reciprocal().unsqueeze(1);
  out.absmax.copy_(at::bucketize(scaled, midpoints(out.levels)).flatten().narrow(0, 0, absmax.numel()));
}

Tensor block_scales(const FourBit& weight) {
  if (!weight.double_quant()) return weight.absmax;
  const Tensor groups = in_groups(weight.levels.index_select(0, weight.absmax.to(at::kInt)), kScaleGroup);
  return groups.mul_(weight.group_absmax.unsqueeze(1)).add_(weight.offset).flatten();
}

// The reference implementation on a CPU, also a loop. `out` is row-major float32.
void dequantise_on_cpu(const FourBit& weight, const Tensor& out, double factor) {
  const Tensor scales = block_scales(weight) * factor;
  std::array<std::array<float, 2>, 256> pairs{};
  const auto& values = weight.codebook->values;
  for (size_t byte = 0; byte < pairs.size(); ++byte) pairs[byte] = {values[byte / 16], values[byte % 16]};
  const uint8_t* codes = pointer<uint8_t>(weight.codes);
  const float* scale_of = pointer<float>(scales);
  const int64_t columns = out.size(1);
  auto* start = pointer<float>(out);
  at::parallel_for(0, out.size(0), 16, [&, stride = out.stride(0)](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float* target = start + (row * stride);
      for (int64_t index = row * columns, row_end = index + columns; index < row_end;) {
        const float scale = scale_of[index / kBlockSize];
        if (index % kBlockSize != 0 || index + kBlockSize > row_end) {
          *target++ = pairs[codes[index / 2]][index % 2] * scale;
          ++index;
          continue;
        }
        std::array<std::array<float, 2>, kBlockSize / 2> block;  // a whole block, in loops that vectorise
        for (int i = 0; i < kBlockSize / 2; ++i) block[i] = pairs[codes[(index / 2) + i]];
        for (const auto& [even, odd] : block) {
          *target++ = even * scale;
          *target++ = odd * scale;
        }
        index += kBlockSize;
      }
    }
  });
}

// The reference implementation in ATen alone, as a GPU needs: `rows` of a weight with `columns` columns, in float32.
Tensor dequantise_in_aten(const FourBit& weight, RowRange rows, int64_t columns, double factor) {
  constexpr int64_t kGroupWeights = int64_t{kBlockSize} * kScaleGroup;
  const int64_t first = rows.first * columns / kGroupWeights * kGroupWeights;  // whole groups of scales
  const int64_t end = (rows.first + rows.count) * columns;
  const auto part = [&](const Tensor& values, int64_t weights_each) {
    return values.defined() ? values.slice(0, first / weights_each, ceil_div(end, weights_each)) : values;
  };
  FourBit slice = weight;
  slice.absmax = part(weight.absmax, kBlockSize);
  slice.group_absmax = part(weight.group_absmax, kGroupWeights);
  const Tensor bytes = part(weight.codes, 2).to(at::kInt);
  const Tensor codes = at::stack({bytes.bitwise_right_shift(4), bytes.bitwise_and(15)}, 1).flatten();
  const Tensor book = at::tensor(at::ArrayRef<float>(weight.codebook->values)).to(codes.device());
  const Tensor blocks = in_groups(book.index_select(0, codes), kBlockSize);
  blocks.mul_((block_scales(slice).narrow(0, 0, blocks.size(0)) * factor).unsqueeze(1));
  return blocks.flatten().slice(0, (rows.first * columns) - first, end - first).view({rows.count, columns});
}

// y = x weight', in float32.
void multiply_reference(const Tensor& x, const FourBit& weight, const Tensor& y) {
  if (y.is_cuda()) {
    return for_chunks(y.size(1), reference_block_rows(at::kCUDA, x.size(1)), [&](RowRange outs) {
      outs(y.t()).copy_(dequantise_in_aten(weight, outs, x.size(1), 1).mm(x.to(at::kFloat).t()));
    });
  }
  const Tensor values = at::empty({y.size(1), x.size(1)});
  dequantise_on_cpu(weight, values, 1);
  y.copy_(x.to(at::kFloat).mm(values.t()));
}

kernels::FourBitProjection projection_of(std::span<const FourBitModule> modules, int64_t in) {
  ensure(modules.size() <= kernels::LoraModules::kMost, "a projection has few modules");
  kernels::FourBitProjection projection{.codebook = *modules.front().weight->codebook};
  for (const auto& [weight, outs, lora] : modules) {
    ensure(in * outs == 2 * weight->codes.numel() && weight->codebook == modules.front().weight->codebook,
           "a projection's modules are alike");
    const kernels::FourBitWeight stored = weight->for_kernel();
    projection.modules[projection.count++] = {stored.codes, stored.scales, static_cast<int>(outs),
                                              lora != nullptr ? lora->for_kernel() : kernels::LoraModule{}};
  }
  return projection;
}

}  // namespace

const kernels::Codebook& nf4_codebook() {
  static constexpr kernels::Codebook kNf4 = [] {
    kernels::Codebook book{
        .values = {-1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F, -0.28444138169288635F,
                   -0.18477343022823334F, -0.09105003625154495F, 0.0F, 0.07958029955625534F, 0.16093020141124725F,
                   0.24611230194568634F, 0.33791524171829224F, 0.44070982933044434F, 0.5626170039176941F,
                   0.7229568362236023F, 1.0F},
        .thresholds = {},
        .codes = 0xFEDCBA9876543210};
    for (int i = 0; i < 15; ++i) book.thresholds[i] = (book.values[i] + book.values[i + 1]) / 2;
    return book;
  }();
  return kNf4;
}

// Bit 3 is the sign, and the other bits are not in order of value.
const kernels::Codebook& fp4_codebook() {
  static constexpr kernels::Codebook kFp4{
      .values = {0.0F, 0.0625F / 12, 8.0F / 12, 1.0F, 4.0F / 12, 6.0F / 12, 2.0F / 12, 3.0F / 12,  //
                 0.0F, -0.0625F / 12, -8.0F / 12, -1.0F, -4.0F / 12, -6.0F / 12, -2.0F / 12, -3.0F / 12},
      .thresholds = {-0.8333333F, -0.583333F, -0.4166667F, -0.29166667F, -0.20833333F, -0.0859375F, -0.00260417F,
                     -1e-37F, 0.00260417F, 0.0859375F, 0.20833333F, 0.29166667F, 0.4166667F, 0.583333F, 0.8333333F},
      .codes = 0x3254761089EFCDAB};
  return kFp4;
}

kernels::FourBitWeight FourBit::for_kernel() const {
  const float* plain = double_quant() ? nullptr : pointer<float>(absmax);
  const uint8_t* quantised = double_quant() ? pointer<uint8_t>(absmax) : nullptr;
  return {raw(codes), {plain, quantised, raw(levels), raw(group_absmax), raw(offset)}, *codebook};
}

FourBit FourBit::take(Arena& arena, int64_t count, const kernels::Codebook& codebook, bool double_quant) {
  const int64_t blocks = ceil_div(count, kBlockSize);
  FourBit weight{&codebook, arena.take({ceil_div(count, 2)}, at::kByte),
                 arena.take({blocks}, double_quant ? at::kByte : at::kFloat)};
  if (!double_quant) return weight;
  weight.levels = arena.take({kernels::kScaleLevels}, at::kFloat);
  weight.group_absmax = arena.take({ceil_div(blocks, kScaleGroup)}, at::kFloat);
  weight.offset = arena.take({1}, at::kFloat);
  return weight;
}

void quantize(const Tensor& weight, const FourBit& out) {
  ensure(weight.is_contiguous() && ceil_div(weight.numel(), 2) == out.codes.numel(), "a weight fills its codes");
  const Tensor absmax =
      out.double_quant() ? at::empty(out.absmax.sizes(), weight.options().dtype(at::kFloat)) : out.absmax;
  dispatch("4-bit quantisation", {out.codes, absmax},
           bind_kernel(kernels::quantize_four_bit, weight, *out.codebook, out.codes, absmax), {},
           [&] { quantize_reference(weight, out, absmax); });
  if (!out.double_quant()) return;

  static const Tensor levels = make_scale_levels();
  out.levels.copy_(levels, /*non_blocking=*/true);
  out.offset.copy_(absmax.to(at::kDouble).mean());  // in float32 the number of threads would change the last bit
  const auto kernel = bind_kernel(kernels::quantize_scales, absmax, absmax.numel(), out.offset, out.levels, out.absmax,
                                  out.group_absmax);
  dispatch("double quantisation", {out.absmax, out.group_absmax}, kernel, {},
           [&] { quantize_scales_reference(absmax, out); });
}

void dequantise(const FourBit& weight, const Tensor& out, double factor) {
  const bool transposed = out.stride(1) != 1;
  const bool fp8 = out.scalar_type() == at::kFloat8_e4m3fn;
  ensure(ceil_div(out.numel(), 2) == weight.codes.numel(), "a weight fills its dequantised matrix");
  ensure(fp8 ? out.size(0) % 16 == 0 && out.size(1) % 16 == 0 : !transposed,
         "FP8 alone is transposed, and comes in multiples of 16");
  const auto kernel = bind_kernel(transposed ? kernels::dequantise_four_bit_transposed : kernels::dequantise_four_bit,
                                  weight, static_cast<float>(factor), transposed ? out.t() : out);
  const CpuKernel cpu = bind_kernel(simd::cpu().dequantise_four_bit, weight, static_cast<float>(factor), out);
  dispatch("4-bit dequantisation", {out}, kernel, fp8 ? CpuKernel() : cpu, [&] {
    if (out.is_cuda()) {
      return for_chunks(out.size(0), reference_block_rows(at::kCUDA, 4 * out.size(1)),
                        [&](RowRange rows) { rows(out).copy_(dequantise_in_aten(weight, rows, out.size(1), factor)); });
    }
    const Tensor values = out.scalar_type() == at::kFloat ? out : at::empty(out.sizes(), at::kFloat);
    dequantise_on_cpu(weight, values, factor);
    if (!values.is_same(out)) out.copy_(values);
  });
}

void multiply(const Tensor& x, const FourBit& weight, const Tensor& y) {
  ensure(ceil_div(x.size(1) * y.size(1), 2) == weight.codes.numel() && x.size(0) == y.size(0),
         "a matmul's shapes agree");
  const auto kernel = bind_kernel(kernels::four_bit_matmul, x, weight, y);
  const FourBitModule module{&weight, y.size(1), nullptr};
  const auto cpu = [&] { four_bit_projection(x, {&module, 1}, {}, {}, y); };
  dispatch("the 4-bit matmul", {y}, kernel, x.size(1) % kBlockSize == 0 ? cpu : CpuKernel(),
           [&] { multiply_reference(x, weight, y); });
}

bool suits_four_bit_projection(at::DeviceType device, at::ScalarType dtype, int64_t in) {
  if (device == at::kCPU) return in % kBlockSize == 0;
  return c10::elementSize(dtype) == 2 && in % kernels::kProjectionMultiple == 0;
}

void four_bit_projection(const Tensor& x, std::span<const FourBitModule> modules, const Tensor& u,
                         const Tensor& residual, const Tensor& y) {
  ensure_alike(y, {residual});
  const bool suits_gpu = suits_four_bit_projection(at::kCUDA, x.scalar_type(), x.size(1)) && x.stride(0) % 8 == 0;
  ensure(x.size(0) == y.size(0) && (suits_gpu || !runs_gpu_code(y.device())), "a projection suits its kernel");
  const auto projection = [&] { return projection_of(modules, x.size(1)); };
  const auto kernel = bind_kernel(kernels::four_bit_projection, x, projection, u, residual, y);
  const auto cpu = bind_kernel(simd::cpu().four_bit_projection, x, projection, u, residual, y);
  dispatch("the 4-bit projection", {y}, kernel, x.size(1) % kBlockSize == 0 ? cpu : CpuKernel(), [&] {
    for (int64_t first = 0; const auto& [weight, outs, lora] : modules) {
      const Tensor sum = at::empty({y.size(0), outs}, y.options().dtype(at::kFloat));
      multiply_reference(x, *weight, sum);
      if (lora != nullptr) sum.addmm_(lora->ranks().columns(u).to(at::kFloat), lora->b.t(), 1, lora->scale);
      if (residual.defined()) sum.add_(residual.narrow(1, first, outs));
      y.narrow(1, first, outs).copy_(sum);
      first += outs;
    }
  });
}

bool suits_matmul_with_codes(at::DeviceType device, at::ScalarType dtype, int64_t out, int64_t in) {
  return device == at::kCPU && dtype == at::kFloat && out % 16 == 0 && in % kBlockSize == 0;
}

void matmul_with_codes(const Tensor& x, const Tensor& weight, std::span<const FourBitModule> modules, const Tensor& y,
                       const Tensor& addend) {
  ensure_alike(y, {addend});
  ensure(x.size(0) == y.size(0) && x.size(1) == weight.size(0) && weight.size(1) == y.size(1),
         "a matmul's shapes agree");
  const bool transposed = weight.stride(1) != 1;
  const Tensor stored = transposed ? weight.t() : weight;
  const int64_t in = 2 * modules.front().weight->codes.numel() / modules.front().outs;
  if (runs_cpu_kernels(y.device())) {
    const kernels::FourBitProjection codes = projection_of(modules, in);
    return simd::cpu().matmul({{matrix(x)}, {matrix(stored), transposed, {}, &codes, in}, matrix(y), matrix(addend)});
  }
  for (int64_t first = 0; const FourBitModule& module : modules) {
    dequantise(*module.weight, stored.narrow(0, first, module.outs).narrow(1, 0, in));
    first += module.outs;
  }
  matmul(x, weight, y, addend);
}

double magnitude_bound(const FourBit& weight) {
  return (weight.double_quant() ? weight.group_absmax.max() + weight.offset : weight.absmax.max()).item<double>();
}

EightBit EightBit::take(Arena& arena, int64_t rows, int64_t columns) {
  return {arena.take({rows, columns}, at::kChar), arena.take({rows}, at::kFloat)};
}

void quantize(const Tensor& weight, const EightBit& out) {
  ensure(weight.sizes() == out.codes.sizes(), "a weight fills its codes");
  const auto kernel = bind_kernel(kernels::quantize_eight_bit, weight, out.codes, out.scales);
  const auto reference = [&](RowRange rows) {
    const Tensor values = rows(weight).to(at::kHalf).to(at::kFloat);
    const Tensor largest = rows(out.scales).copy_(values.abs().amax(1)).clamp_min(1e-30).unsqueeze(1);
    rows(out.codes).copy_(values.mul_(at::full_like(largest, kLargestInt8).div_(largest)).round_());
  };
  dispatch_rows("8-bit quantisation", out.codes, kernel, {}, reference, out.scales);
}

void dequantise(const EightBit& weight, const Tensor& out) {
  ensure(weight.codes.sizes() == out.sizes(), "a weight fills its dequantised matrix");
  const auto kernel = bind_kernel(kernels::dequantise_eight_bit, weight.codes, weight.scales, out);
  const auto cpu = bind_kernel(simd::cpu().dequantise_eight_bit, weight.codes, weight.scales, out);
  dispatch_rows("8-bit dequantisation", out, kernel, cpu,
                [&](RowRange rows) { rows(out).copy_(dequantised_rows(&weight, rows, out.size(1))); });
}

Tensor dequantised_rows(const HeldWeight& weight, RowRange rows, int64_t columns) {
  if (const auto* const* dense = std::get_if<const Tensor*>(&weight)) return rows(**dense).to(at::kFloat);
  if (const auto* const* four_bit = std::get_if<const FourBit*>(&weight))
    return dequantise_in_aten(**four_bit, rows, columns, 1);
  if (const auto* const* packed = std::get_if<const Packed*>(&weight)) return unpacked_rows(**packed, rows);
  const EightBit& eight_bit = *std::get<const EightBit*>(weight);
  return rows(eight_bit.codes) * (rows(eight_bit.scales) / kLargestInt8).unsqueeze(1);
}

}  // namespace finetune::ops
