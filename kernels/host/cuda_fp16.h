#pragma once

#include "kernels/host/small_float.h"

// NOLINTNEXTLINE(bugprone-reserved-identifier)
struct __half : finetune::kernels::host::SmallFloat<uint16_t, 10, false> {
  using SmallFloat::SmallFloat;
};

// NOLINTNEXTLINE(bugprone-reserved-identifier)
inline __half __ushort_as_half(uint16_t bits) { return std::bit_cast<__half>(bits); }
