#pragma once

#include "kernels/types.h"

namespace finetune::kernels {

// For a matmul's input that none of our kernels produces.
void cast_to_fp8(const Matrix& x, const Fp8Rows& fp8, Stream stream);

}  // namespace finetune::kernels
