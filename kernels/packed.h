#pragma once

#include <array>

#include "kernels/types.h"

// Weights that another tool quantised, held with that tool's own codes and scales.
namespace finetune::kernels {

constexpr int kPackedRun = 16;  // neighbouring weights that are unpacked together. Divides every row and every group

enum class Packing {
  // ggml's blocks, each with its own scales.
  Q4_0,
  Q4_1,
  Q5_0,
  Q5_1,
  Q8_0,
  Q2K,
  Q3K,
  Q4K,
  Q5K,
  Q6K,
  Iq4Nl,
  Iq4Xs,
  Mxfp4,
  // A row is a stream of codes, low bits first, and the scales lie apart: weight = scale * (code's value - zero).
  Integers,
  E2M1,
  E4M3
};

struct BlockFormat {
  const char* name;
  uint32_t ggml_type;
  int weights;  // in a block
  int bytes;
  Packing packing;
  int scale_at;  // the byte at which the scale of the whole block starts
};

inline constexpr std::array<BlockFormat, 13> kBlockFormats = {{{"Q4_0", 2, 32, 18, Packing::Q4_0, 0},
                                                               {"Q4_1", 3, 32, 20, Packing::Q4_1, 0},
                                                               {"Q5_0", 6, 32, 22, Packing::Q5_0, 0},
                                                               {"Q5_1", 7, 32, 24, Packing::Q5_1, 0},
                                                               {"Q8_0", 8, 32, 34, Packing::Q8_0, 0},
                                                               {"Q2_K", 10, 256, 84, Packing::Q2K, 80},
                                                               {"Q3_K", 11, 256, 110, Packing::Q3K, 108},
                                                               {"Q4_K", 12, 256, 144, Packing::Q4K, 0},
                                                               {"Q5_K", 13, 256, 176, Packing::Q5K, 0},
                                                               {"Q6_K", 14, 256, 210, Packing::Q6K, 208},
                                                               {"IQ4_NL", 20, 32, 18, Packing::Iq4Nl, 0},
                                                               {"IQ4_XS", 23, 256, 136, Packing::Iq4Xs, 0},
                                                               {"MXFP4", 39, 32, 17, Packing::Mxfp4, 0}}};

// An E4M3 scale is divided by the matrix's own divisor, as in NVFP4. An E8M0 scale is 2^(byte - 127).
enum class ScaleType { Float32, Float16, BFloat16, E4M3, E8M0 };

struct PackedFormat {
  Packing packing;
  // The matrix has an index by column. In ggml's blocks, the index says where each column is stored, and keeps runs
  // whole. Otherwise the index names each column's group, as under GPTQ's desc_act.
  bool indexed;

  // The rest is not for ggml's blocks.
  int bits;  // 2, 3, 4 or 8
  ScaleType scale_type;
  int group_rows;  // that share a scale. 0: all
  int group_columns;
  bool has_zeros;  // each scale has a byte, which is added to `zero`
  int zero;

  constexpr bool in_blocks() const { return packing < Packing::Integers; }
  bool operator==(const PackedFormat&) const = default;
};

// A part that the format lacks is null.
struct PackedWeight {
  PackedFormat format;  // with no group size of 0
  int row_bytes;
  int groups;  // in a row of scales
  const uint8_t* codes;
  const uint8_t* scales;
  const uint8_t* zeros;
  const uint8_t* index;    // int32
  const uint8_t* divisor;  // float32

  // The matrix of the same format that lies so many bytes on.
  [[gnu::always_inline]] constexpr PackedWeight moved(int64_t bytes) const {
    PackedWeight other = *this;
    other.codes += bytes;
    if (scales != nullptr) other.scales += bytes;
    if (zeros != nullptr) other.zeros += bytes;
    if (index != nullptr) other.index += bytes;
    if (divisor != nullptr) other.divisor += bytes;
    return other;
  }
};

// Dequantises as many rows as `out` has, from `first_row` on.
void dequantise_packed(const PackedWeight& weight, int64_t first_row, const Matrix& out, Stream stream);

// y = x weight', without dequantising the weight into memory.
void packed_matmul(const Matrix& x, const PackedWeight& weight, const Matrix& y, Stream stream);

}  // namespace finetune::kernels
