#pragma once

#include "kernels/four_bit.h"
#include "kernels/packed.h"
#include "kernels/routing.h"

// Matmuls in which each slot is multiplied by its own expert's matrix. The kernels read the experts' counts of slots on
// the device, so the host never learns them. An input has a row for each slot, or one for each token, which then serves
// all of the token's slots.
namespace finetune::kernels {

constexpr int kFewSlots = 16;  // up to this many for an average expert, a GPU's forward matmul uses small tiles

// Every expert's matrix. An expert's rows are those of one or two parts, such as gate and up, which are quantised
// separately. The pointers are the first part's, and each further part lies `stride` bytes beyond the last.
struct ExpertMatrices {
  enum class Format { Absent, Dense, Float32, FourBit, EightBit, Packed };  // Dense: in the input's type

  Format format = Format::Absent;
  const void* values = nullptr;  // or codes
  BlockScales scales{};          // in 8 bits, `absmax` has one for each row
  int64_t stride = 0;
  int parts = 1;
  int rows = 0;  // of a part
  int columns = 0;

  template <typename T>
  constexpr const T* of_part(const T* first, int64_t part) const {
    const void* bytes = first;
    bytes = static_cast<const char*>(bytes) + (part * stride);
    return static_cast<const T*>(bytes);
  }
  constexpr BlockScales scales_of_part(int64_t part) const {
    if (scales.quantised == nullptr) return {scales.absmax == nullptr ? nullptr : of_part(scales.absmax, part)};
    return {nullptr, of_part(scales.quantised, part), of_part(scales.levels, part), of_part(scales.group_absmax, part),
            of_part(scales.offset, part)};
  }
};

// For a slot of the expert e: out = x W[e]' + scale u F[e]' + bias_weight * bias[e], without the transposes in the
// backward direction. Each of the three terms is optional. Matrices are rounded to x's type, and sums are float32.
struct GroupedMatmul {
  ExpertSlots sorted;
  bool backward;
  Matrix x;
  ExpertMatrices weights;
  Codebook codebook;
  Matrix u;
  ExpertMatrices factor;  // float32: LoRA's A or B
  float scale;
  const float* bias;          // [E, out's columns]
  const float* bias_weights;  // by slot; null for 1
  Matrix out;
  PackedWeight
      packed[2];  // the first expert's parts, whose formats may differ. Only an expert's bytes are evenly spaced
};

void grouped_matmul(const GroupedMatmul& matmul, Stream stream);

// A gradient of LoRA's factor: for each expert, out[e] += scale * the sum over its slots of wide' thin, which is
// [wide's columns, rank]; or with `transposed`, of thin' wide.
struct GroupedGradient {
  ExpertSlots sorted;
  Matrix wide;
  Matrix thin;  // by slot
  float scale;
  bool transposed;
  float* out;
};

void add_grouped_gradient(const GroupedGradient& gradient, Stream stream);

}  // namespace finetune::kernels
