#include "kernels/common/launch.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/noise.h"

namespace finetune::kernels {
namespace {

template <typename T, int N>
__global__ void add_noise_kernel(Noise noise, Matrix x) {
  const float bound = noise.alpha * rsqrtf(static_cast<float>(noise.row_lengths[blockIdx.x] * x.columns));
  T* row = row_of<T>(x, blockIdx.x);
  for_packs<N>(x.columns, [&](int column) {
    Floats<N> values = load<N>(row + column);
    for (int i = 0; i < N; ++i) values[i] += bound * noise.draw(blockIdx.x, column + i);
    store(row + column, values);
  });
}

}  // namespace

void add_noise(const Noise& noise, const Matrix& x, Stream stream) {
  dispatch(x.dtype, packable({x}), [&]<typename T, int N>() {
    launch<add_noise_kernel<T, N>>({x.rows}, threads_for(x.columns / N), stream, noise, x);
  });
}

}  // namespace finetune::kernels
