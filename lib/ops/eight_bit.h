#pragma once

#include "ops/memory.h"

namespace finetune::ops {

// A matrix in bitsandbytes' 8-bit layout, as views of memory that someone else owns.
struct EightBit {
  static EightBit take(Arena& arena, int64_t rows, int64_t columns);

  Tensor codes;   // int8 [rows, columns]
  Tensor scales;  // float32 [rows]: each row's largest magnitude
};

void quantize(const Tensor& weight, const EightBit& out);
void expand(const EightBit& weight, const Tensor& out);

}  // namespace finetune::ops
