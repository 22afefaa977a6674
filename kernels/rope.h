#pragma once

#include "kernels/types.h"

namespace finetune::kernels {

struct Rotation {
  const float* cos;  // [tokens, pairs]
  const float* sin;
  int64_t pairs;  // element i of a head turns with element i + pairs; any beyond stay
  int64_t heads;  // the leading heads of a row that turn: those of q and k
  int64_t head_size;
  bool inverse;  // which is also the backward pass
};

// In place.
void rope(const Matrix& qkv, const Rotation& rotation, const Fp8Rows& fp8, Stream stream);

}  // namespace finetune::kernels
