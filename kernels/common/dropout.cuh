#pragma once

#include "kernels/common/pack_bits.cuh"
#include "kernels/random.h"

namespace finetune::kernels {

// A dropout mask over one pack of a token's channels. The draws lie in pairs, as the pack's 16-bit values do.
class PackMask {
 public:
  // Keeps everything.
  PackMask() = default;
  // `first` is a multiple of 8.
  __device__ PackMask(const DropoutMask& mask, uint64_t row_key, uint32_t first) : threshold_(mask.threshold()) {
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) draws_[i] = hash_combine(row_key, (first / 4) + (i / 2)) >> (i % 2 * 32);
  }

  __device__ bool keeps(int i) const {
    return (i % 2 == 0 ? draws_[i / 2] << 16U : draws_[i / 2]) >= threshold_ << 16U;
  }

  // Zeroes the dropped channels. The caller scales the others.
  template <typename T>
  __device__ PackBits<T> drop(PackBits<T> pack) const {
#pragma unroll
    for (int i = 0; i < static_cast<int>(sizeof(pack.words) / 4); ++i) {
      if constexpr (sizeof(T) == 2) {
        pack.words[i] &= __vcmpgeu2(draws_[i], threshold_ * 0x10001U);
      } else if (!keeps(i)) {
        pack.words[i] = 0;
      }
    }
    return pack;
  }

 private:
  uint32_t draws_[4] = {};
  uint32_t threshold_ = 0;
};

}  // namespace finetune::kernels
