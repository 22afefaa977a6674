#include "kernels/common/fp8.cuh"
#include "kernels/rope.h"

namespace finetune::kernels {
namespace {

template <typename T, int N>
__global__ void rope_kernel(Matrix qkv, Rotation rotation, Fp8Rows fp8) {
  const int64_t token = blockIdx.x;
  const int pairs = static_cast<int>(rotation.pairs);
  const float sign = rotation.inverse ? -1 : 1;
  for_packs<N>(rotation.heads * pairs, [&](int index) {
    const int pair = index % pairs;
    T* address = row_of<T>(qkv, token) + (index / pairs * rotation.head_size) + pair;
    const Floats<N> cos = load<N>(rotation.cos + (token * pairs) + pair);
    const Floats<N> sin = load<N>(rotation.sin + (token * pairs) + pair);
    Floats<N> low = load<N>(address);
    Floats<N> high = load<N>(address + pairs);
    for (int i = 0; i < N; ++i) {
      const float turned_low = (low[i] * cos[i]) - (sign * high[i] * sin[i]);
      high[i] = (high[i] * cos[i]) + (sign * low[i] * sin[i]);
      low[i] = turned_low;
    }
    store(address, low);
    store(address + pairs, high);
  });
  cast_own_row<T, N>(qkv, fp8);
}

}  // namespace

void rope(const Matrix& qkv, const Rotation& rotation, const Fp8Rows& fp8, Stream stream) {
  const bool packed = packable({qkv}) && rotation.pairs % kPack == 0 && rotation.head_size % kPack == 0;
  dispatch(qkv.dtype, packed, [&]<typename T, int N>() {
    launch<rope_kernel<T, N>>({qkv.rows}, threads_for(rotation.heads * rotation.pairs / N), stream, qkv, rotation, fp8);
  });
}

}  // namespace finetune::kernels
