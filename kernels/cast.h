#pragma once

#include "kernels/types.h"

namespace finetune::kernels {

// Casts a matmul's input to FP8, for inputs that no other kernel of ours writes.
void cast_to_fp8(const Matrix& x, const Fp8Rows& fp8, Stream stream);

}  // namespace finetune::kernels
