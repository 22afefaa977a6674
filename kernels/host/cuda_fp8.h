#pragma once

#include "kernels/host/small_float.h"

// NOLINTNEXTLINE(bugprone-reserved-identifier)
struct __nv_fp8_e4m3 : finetune::kernels::host::SmallFloat<uint8_t, 3, true> {
  using SmallFloat::SmallFloat;
};
