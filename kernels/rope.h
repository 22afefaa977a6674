#pragma once

#include "kernels/types.h"

namespace finetune::kernels {

struct Rotation {
  const float* cos;  // [tokens, pairs]
  const float* sin;
  int64_t pairs;  // element i of a head is rotated with element i + pairs; later elements are unchanged
  int64_t heads;  // the leading heads of a row that are rotated: those of q and k
  int64_t head_size;
  bool inverse;  // the inverse rotation is also the backward pass
};

// Rotates in place.
void rope(const Matrix& qkv, const Rotation& rotation, const Fp8Rows& fp8, Stream stream);

}  // namespace finetune::kernels
