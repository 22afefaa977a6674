#include "kernels/cast.h"
#include "kernels/common/fp8.cuh"

namespace finetune::kernels {
namespace {

template <typename T, int N>
__global__ void cast_kernel(Matrix x, Fp8Rows fp8) {
  cast_own_row<T, N>(x, fp8);
}

}  // namespace

void cast_to_fp8(const Matrix& x, const Fp8Rows& fp8, Stream stream) {
  dispatch(x.dtype, packable({x}), [&]<typename T, int N>() {
    launch<cast_kernel<T, N>>({x.rows}, threads_for(x.columns / N), stream, x, fp8);
  });
}

}  // namespace finetune::kernels
