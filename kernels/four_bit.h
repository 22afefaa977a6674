#pragma once

#include "kernels/lora.h"

// Weights in bitsandbytes' 4-bit layout: flattened, in blocks that ignore row ends, even elements in high nibbles.
namespace finetune::kernels {

constexpr int kBlockSize = 64;     // weights that share a scale
constexpr int kScaleGroup = 256;   // scales that share a second scale, under double quantisation
constexpr int kScaleLevels = 256;  // the values that a quantised scale can take

constexpr int kFusedTokens = 8;          // four_bit_matmul reads the codes once for this many tokens
constexpr int kProjectionTokens = 64;    // with more, four_bit_projection is no longer memory-bound
constexpr int kProjectionMultiple = 32;  // divides the input width: the weights in 16 bytes of codes

struct Codebook {
  float values[16];      // by code
  float thresholds[15];  // ascending
  uint64_t codes;        // nibble k is the code of a value above exactly k thresholds

  constexpr uint32_t encode(float x) const {
    uint32_t above = 0;
    for (const float threshold : thresholds) above += x > threshold ? 1 : 0;
    return (codes >> (4 * above)) & 15U;
  }
};

// A block's scale is absmax[block], or else levels[quantised[block]] * group_absmax[block / 256] + *offset.
struct BlockScales {
  const float* absmax;
  const uint8_t* quantised;
  const float* levels;
  const float* group_absmax;
  const float* offset;
};

struct FourBitWeight {
  const uint8_t* codes;
  BlockScales scales;
  Codebook codebook;
};

// `weight` is contiguous.
void quantize_four_bit(const Matrix& weight, const Codebook& codebook, uint8_t* codes, float* absmax, Stream stream);

// Quantises absmax - *offset to the nearest of the ascending `levels`.
void quantize_scales(const float* absmax, int64_t count, const float* offset, const float* levels, uint8_t* quantised,
                     float* group_absmax, Stream stream);

// Dequantises: out = weight * factor, in any type.
void dequantise_four_bit(const FourBitWeight& weight, float factor, const Matrix& out, Stream stream);

// As above, into a transposed FP8 matrix, as FP8 matmuls need. Both sizes are multiples of 16.
void dequantise_four_bit_transposed(const FourBitWeight& weight, float factor, const Matrix& out, Stream stream);

// y = x weight', without dequantising the weight into memory.
void four_bit_matmul(const Matrix& x, const FourBitWeight& weight, const Matrix& y, Stream stream);

// The modules of one projection, whose results lie side by side.
struct FourBitProjection {
  struct Module {
    const uint8_t* codes;
    BlockScales scales;
    int outs;
    LoraModule lora;  // of rank 0 if the module has no adapter
  };
  Module modules[LoraModules::kMost];
  int count;
  Codebook codebook;
};

// y = x weight' + u (scale B)' + residual, on the tensor cores, directly from the codes and the float32 B. x has a
// 16-bit type and aligned rows. `u` is needed only with an adapter, and `residual` is optional.
void four_bit_projection(const Matrix& x, const FourBitProjection& projection, const Matrix& u, const Matrix& residual,
                         const Matrix& y, Stream stream);

}  // namespace finetune::kernels
