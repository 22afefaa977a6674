#pragma once

#include "kernels/host/small_float.h"

// NOLINTNEXTLINE(bugprone-reserved-identifier)
struct __nv_bfloat16 : finetune::kernels::host::SmallFloat<uint16_t, 7, false> {
  using SmallFloat::SmallFloat;
};
