#pragma once

#include <cstring>

#include "kernels/common/launch.cuh"
#include "kernels/common/pack.cuh"

namespace finetune::kernels {

// A pack as whole registers. The compiler would split a pack of 16-bit elements straight after loading it, and so stall
// until the load arrives.
template <typename T>
struct alignas(sizeof(T) * kPack) PackBits {
  uint32_t words[sizeof(T) * kPack / 4];

  __device__ static PackBits at(const T* address) { return *reinterpret_cast<const PackBits*>(address); }

  __device__ Floats<kPack> floats() const {
    Pack<T, kPack> pack;
    memcpy(static_cast<void*>(&pack), words, sizeof(words));
    return load<kPack>(pack.values);
  }
};

}  // namespace finetune::kernels
