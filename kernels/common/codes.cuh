#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/four_bit.h"

// Reading 4-bit weights. An index counts weights from the start of the flattened matrix.
namespace finetune::kernels {

// The scale is rounded after each operation, as in bitsandbytes.
__device__ inline float scale_of(const BlockScales& scales, uint64_t index) {
  const uint64_t block = index / kBlockSize;
  if (scales.quantised == nullptr) return scales.absmax[block];
  return __fadd_rn(__fmul_rn(scales.levels[scales.quantised[block]], scales.group_absmax[block / kScaleGroup]),
                   *scales.offset);
}

// The codes of the N weights from `index`, arranged for code_at.
template <int N>
__device__ uint32_t load_codes(const uint8_t* codes, uint64_t index) {
  if constexpr (N == kPack) {
    return *reinterpret_cast<const uint32_t*>(codes + (index / 2));
  } else {
    return static_cast<uint32_t>(codes[index / 2]) << (index % 2 * 4);
  }
}

__device__ inline uint32_t code_at(uint32_t codes, unsigned i) { return (codes >> (4 * (i ^ 1U))) & 15U; }

// In shared memory each of the 16 values has its own bank, so a warp's look-ups never conflict.
__device__ inline const float* share_values(const Codebook& codebook) {
  __shared__ float values[16];
  if (threadIdx.x == 0) {
#pragma unroll
    for (int code = 0; code < 16; ++code) values[code] = codebook.values[code];
  }
  __syncthreads();
  return values;
}

}  // namespace finetune::kernels
