#pragma once

#include <variant>

#include "kernels/four_bit.h"
#include "ops/lora.h"
#include "ops/packed.h"

// Frozen weights in bitsandbytes' 4-bit and 8-bit layouts.
namespace finetune::ops {

const kernels::Codebook& nf4_codebook();
const kernels::Codebook& fp4_codebook();

// A 4-bit matrix, as views into an arena.
struct FourBit {
  static FourBit take(Arena& arena, int64_t count, const kernels::Codebook& codebook, bool double_quant);

  bool double_quant() const { return levels.defined(); }

  const kernels::Codebook* codebook = nullptr;
  Tensor codes;   // uint8 [(count + 1) / 2]
  Tensor absmax;  // [blocks]: float32, or under double quantisation uint8 indices of `levels`
  Tensor levels;  // float32, like the next two, and defined only under double quantisation
  Tensor group_absmax;
  Tensor offset;

  kernels::FourBitWeight for_kernel() const;
};

// `weight` is contiguous.
void quantize(const Tensor& weight, const FourBit& out);

// Dequantises: out = weight * factor, in any type. An FP8 `out` has sizes in multiples of 16, and may be transposed.
void dequantise(const FourBit& weight, const Tensor& out, double factor = 1);

// y = x weight', for a few tokens, without dequantising the weight into memory.
void multiply(const Tensor& x, const FourBit& weight, const Tensor& y);

// One module of a projection.
struct FourBitModule {
  const FourBit* weight;
  int64_t outs;
  const LoraModule* lora;  // null without an adapter
};

// Whether four_bit_projection has a kernel for an x of that type and width.
bool suits_four_bit_projection(at::DeviceType device, at::ScalarType dtype, int64_t in);
// y = x weight' + u (scale B)' + residual, for all the modules of a projection side by side: decoding's matmul.
// `u` is needed only with an adapter, and `residual` may be undefined.
void four_bit_projection(const Tensor& x, std::span<const FourBitModule> modules, const Tensor& u,
                         const Tensor& residual, const Tensor& y);

// Whether matmul_with_codes takes a module of that size.
bool suits_matmul_with_codes(at::DeviceType device, at::ScalarType dtype, int64_t out, int64_t in);
// y = x weight + addend. `weight` is a matrix or its transpose, and the modules, stacked, stand for that matrix's top
// left corner, which is scratch space. The CPU's kernel dequantises as it packs, which saves a pass through memory.
void matmul_with_codes(const Tensor& x, const Tensor& weight, std::span<const FourBitModule> modules, const Tensor& y,
                       const Tensor& addend = {});

// An upper bound on the elements' magnitudes. Waits for the device.
double magnitude_bound(const FourBit& weight);

// An 8-bit matrix, as views into an arena.
struct EightBit {
  static EightBit take(Arena& arena, int64_t rows, int64_t columns);

  Tensor codes;   // int8 [rows, columns]
  Tensor scales;  // float32 [rows]: each row's largest magnitude
};

void quantize(const Tensor& weight, const EightBit& out);
void dequantise(const EightBit& weight, const Tensor& out);

// A matrix in any format. A dense one is contiguous.
using HeldWeight = std::variant<const Tensor*, const FourBit*, const EightBit*, const Packed*>;

// For reference implementations: those rows of a weight with `columns` columns, in float32, on any device.
Tensor dequantised_rows(const HeldWeight& weight, RowRange rows, int64_t columns);

}  // namespace finetune::ops
