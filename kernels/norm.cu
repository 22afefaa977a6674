#include "kernels/common/fp8.cuh"
#include "kernels/norm.h"

// One block per group. The second read of a row comes from the cache.
namespace finetune::kernels {
namespace {

template <typename T, int N>
__global__ void add_rms_norm_kernel(Matrix x, Matrix branch, Norm norm, Matrix sum, Matrix out, Fp8Rows fp8) {
  const int64_t first = blockIdx.y * norm.width;
  const auto group = [&](const Matrix& matrix) { return row_of<T>(matrix, blockIdx.x) + first; };

  float squares = 0;
  for_packs<N>(norm.width, [&](int column) {
    Floats<N> values = load<N>(group(x) + column);
    if (branch.data != nullptr) {
      const Floats<N> added = load<N>(group(branch) + column);
      // The sum is rounded to its stored type, so that normalising `sum` again gives the same result.
      for (int i = 0; i < N; ++i) values[i] = static_cast<float>(static_cast<T>(values[i] + added[i]));
    }
    if (sum.data != nullptr) store(group(sum) + column, values);
    for (int i = 0; i < N; ++i) squares += values[i] * values[i];
  });
  const float inverse_rms = rsqrtf((block_reduce<Sum>(squares) / static_cast<float>(norm.width)) + norm.eps);

  const T* source = sum.data != nullptr ? group(sum) : group(x);
  for_packs<N>(norm.width, [&](int column) {
    Floats<N> values = load<N>(source + column);
    const Floats<N> weight = load<N>(norm.weight + first + column);
    for (int i = 0; i < N; ++i) values[i] = values[i] * inverse_rms * weight[i];
    store(group(out) + column, values);
  });
  cast_own_row<T, N>(out, fp8);
}

// With g = dy * weight and r = 1 / rms(x): dx = r * (g - x * r^2 * mean(g * x)).
template <typename T, int N>
__global__ void rms_norm_backward_kernel(Matrix dy, Matrix x, Norm norm, bool accumulate, Matrix dx, Fp8Rows fp8) {
  const int64_t first = blockIdx.y * norm.width;
  const auto group = [&](const Matrix& matrix) { return row_of<T>(matrix, blockIdx.x) + first; };
  const auto weighted_gradient = [&](int column) {
    Floats<N> values = load<N>(group(dy) + column);
    const Floats<N> weight = load<N>(norm.weight + first + column);
    for (int i = 0; i < N; ++i) values[i] *= weight[i];
    return values;
  };

  float squares = 0;
  float dot = 0;
  for_packs<N>(norm.width, [&](int column) {
    const Floats<N> input = load<N>(group(x) + column);
    const Floats<N> gradient = weighted_gradient(column);
    for (int i = 0; i < N; ++i) {
      squares += input[i] * input[i];
      dot += gradient[i] * input[i];
    }
  });
  const auto width = static_cast<float>(norm.width);
  const float inverse_rms = rsqrtf((block_reduce<Sum>(squares) / width) + norm.eps);
  const float projection = block_reduce<Sum>(dot) / width * inverse_rms * inverse_rms;

  for_packs<N>(norm.width, [&](int column) {
    const Floats<N> input = load<N>(group(x) + column);
    const Floats<N> gradient = weighted_gradient(column);
    Floats<N> result = accumulate ? load<N>(group(dx) + column) : Floats<N>{};
    for (int i = 0; i < N; ++i) result[i] += inverse_rms * (gradient[i] - (input[i] * projection));
    store(group(dx) + column, result);
  });
  cast_own_row<T, N>(dx, fp8);
}

}  // namespace

void add_rms_norm(const Matrix& x, const Matrix& branch, const Norm& norm, const Matrix& sum, const Matrix& out,
                  const Fp8Rows& fp8, Stream stream) {
  dispatch(x.dtype, packable({x, branch, sum, out}) && norm.width % kPack == 0, [&]<typename T, int N>() {
    launch<add_rms_norm_kernel<T, N>>({x.rows, x.columns / norm.width}, threads_for(norm.width / N), stream, x, branch,
                                      norm, sum, out, fp8);
  });
}

void rms_norm_backward(const Matrix& dy, const Matrix& x, const Norm& norm, bool accumulate, const Matrix& dx,
                       const Fp8Rows& fp8, Stream stream) {
  dispatch(x.dtype, packable({dy, x, dx}) && norm.width % kPack == 0, [&]<typename T, int N>() {
    launch<rms_norm_backward_kernel<T, N>>({x.rows, x.columns / norm.width}, threads_for(norm.width / N), stream, dy, x,
                                           norm, accumulate, dx, fp8);
  });
}

}  // namespace finetune::kernels
