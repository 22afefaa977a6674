#pragma once

#include "kernels/common/codes.cuh"
#include "kernels/common/tile.cuh"
#include "kernels/eight_bit.h"
#include "kernels/grouped_matmul.h"

// The ways in which a grouped matmul reads a pack of its operands. A reader has two steps, so that the tensor cores can
// work while memory answers: read(row, column) only starts the loads, and write(raw, row, address) turns what they
// brought into a pack of T in shared memory. Beyond a matrix's edges, a reader gives any finite values; the input alone
// gives zeros.
namespace finetune::kernels {

// The input's rows, gathered. `rows` is in shared memory.
template <typename T>
struct InputReader {
  using Raw = PackBits<T>;

  const Matrix& x;
  const int* rows;

  __device__ Raw read(int row, int column) const { return read_pack<T>(x, rows[row], column); }
  __device__ void write(const Raw& raw, int /*row*/, T* to) const { *reinterpret_cast<Raw*>(to) = raw; }
};

// One expert's matrix, whose rows run through its parts.
struct ExpertMatrix {
  const ExpertMatrices& all;
  int expert;

  __device__ int part_of(int row) const { return (expert * all.parts) + (row >= all.rows ? all.parts - 1 : 0); }
  __device__ int row_in_part(int row) const { return at_most(row >= all.rows ? row - all.rows : row, all.rows - 1); }
  // Of a weight, within its part.
  __device__ uint32_t index_of(int row, int column) const {
    return (static_cast<uint32_t>(row_in_part(row)) * all.columns) + (column < all.columns ? column : 0);
  }
  template <typename Stored>
  __device__ const Stored* values_of(int row) const {
    return static_cast<const Stored*>(all.of_part(all.values, part_of(row)));
  }
};

// Weights in T; or LoRA's float32 factor, which is scaled.
template <typename T, bool IsFactor>
struct DenseReader {
  using Stored = std::conditional_t<IsFactor, float, T>;
  using Raw = PackBits<Stored>;

  ExpertMatrix matrix;
  float scale = 1;

  __device__ Raw read(int row, int column) const {
    const int count = matrix.all.columns - column;
    const Stored* address = matrix.values_of<Stored>(row) + matrix.index_of(row, column);
    return is_whole_pack(address, count) ? Raw::at(address) : read_elements(address, count);
  }
  __device__ void write(const Raw& raw, int /*row*/, T* to) const {
    if constexpr (IsFactor) {
      Floats<kPack> values = raw.floats();
      for (int i = 0; i < kPack; ++i) values[i] *= scale;
      store(to, values);
    } else {
      *reinterpret_cast<Raw*>(to) = raw;
    }
  }
};

// 4-bit weights whose rows are whole packs. A quantised scale is looked up in the second step, since that load depends
// on another.
template <typename T>
struct CodeReader {
  struct Raw {
    uint32_t codes;
    uint32_t level;
    float absmax;  // of the block, or of its group
  };

  ExpertMatrix matrix;
  const float* code_values;

  __device__ Raw read(int row, int column) const {
    const BlockScales scales = matrix.all.scales_of_part(matrix.part_of(row));
    const uint32_t index = matrix.index_of(row, column);
    const uint32_t codes = load_codes<kPack>(matrix.values_of<uint8_t>(row), index);
    const uint32_t block = index / kBlockSize;
    if (matrix.all.scales.quantised == nullptr) return {codes, 0, scales.absmax[block]};
    return {codes, scales.quantised[block], scales.group_absmax[block / kScaleGroup]};
  }
  __device__ void write(const Raw& raw, int row, T* to) const {
    float scale = raw.absmax;
    if (matrix.all.scales.quantised != nullptr) {
      const BlockScales scales = matrix.all.scales_of_part(matrix.part_of(row));
      scale = __fadd_rn(__fmul_rn(scales.levels[raw.level], scale), *scales.offset);
    }
    Floats<kPack> values;
    for (int i = 0; i < kPack; ++i) values[i] = code_values[code_at(raw.codes, i)] * scale;
    store(to, values);
  }
};

// Any quantised weights, more slowly: those in 8 bits, and those in 4 bits with rows of an odd width.
template <typename T>
struct QuantisedReader {
  using Raw = Floats<kPack>;

  ExpertMatrix matrix;
  const float* code_values;

  __device__ Raw read(int row, int column) const {
    const BlockScales scales = matrix.all.scales_of_part(matrix.part_of(row));
    const uint32_t index = matrix.index_of(row, column);
    const int count = matrix.all.columns - column;
    Raw values = {};
    if (matrix.all.format == ExpertMatrices::Format::FourBit) {
#pragma unroll 1
      for (int i = 0; i < at_most(count, kPack); ++i) {
        const uint32_t codes = load_codes<1>(matrix.values_of<uint8_t>(row), index + i);
        const float value = code_values[code_at(codes, 0)] * scale_of(scales, index + i);
        for (int j = 0; j < kPack; ++j) values[j] = j == i ? value : values[j];  // keeps `values` in registers
      }
      return values;
    }
    const int8_t* codes = matrix.values_of<int8_t>(row) + index;
    const float scale = scales.absmax[matrix.row_in_part(row)] / kLargestInt8;
    values = (is_whole_pack(codes, count) ? PackBits<int8_t>::at(codes) : read_elements(codes, count)).floats();
    for (int i = 0; i < kPack; ++i) values[i] *= scale;
    return values;
  }
  __device__ void write(const Raw& raw, int /*row*/, T* to) const { store(to, raw); }
};

}  // namespace finetune::kernels
