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

constexpr int kHeadThreads = 256;

// Norms of single heads. A *team* of neighbouring threads has one head, a pack each, and a block has many heads.
template <typename T>
class HeadTeam {
 public:
  // Threads beyond the last head repeat the last pack, and store nothing.
  __device__ HeadTeam(const Matrix& x, const Norm& norm) : norm_(norm) {
    const int64_t packs = x.columns / kPack;
    const int64_t wanted = (int64_t{blockIdx.x} * kHeadThreads) + threadIdx.x;
    const auto pack = static_cast<uint32_t>(at_most(wanted, (x.rows * packs) - 1));
    stores_ = wanted == pack;
    row_ = pack / static_cast<uint32_t>(packs);
    column_ = pack % static_cast<uint32_t>(packs) * kPack;
  }

  __device__ Floats<kPack> read(const Matrix& matrix) const { return load<kPack>(row_of<T>(matrix, row_) + column_); }
  __device__ Floats<kPack> weight() const { return load<kPack>(norm_.weight + column_); }
  __device__ void write(const Matrix& matrix, const Floats<kPack>& values) const {
    if (stores_ && matrix.data != nullptr) store(row_of<T>(matrix, row_) + column_, values);
  }

  // Of the products, over the head.
  __device__ float mean(const Floats<kPack>& a, const Floats<kPack>& b) const {
    float sum = 0;
    for (int i = 0; i < kPack; ++i) sum += a[i] * b[i];
    for (int distance = 1; distance < norm_.width / kPack; distance *= 2)
      sum += __shfl_xor_sync(0xFFFFFFFFU, sum, distance);
    return sum / static_cast<float>(norm_.width);
  }

 private:
  const Norm& norm_;
  uint32_t row_;
  uint32_t column_;
  bool stores_;
};

template <typename T>
__global__ void head_norm_kernel(Matrix x, Norm norm, Matrix copy, Matrix out) {
  const HeadTeam<T> team(x, norm);
  Floats<kPack> values = team.read(x);
  const Floats<kPack> weight = team.weight();
  team.write(copy, values);
  const float inverse_rms = rsqrtf(team.mean(values, values) + norm.eps);
  for (int i = 0; i < kPack; ++i) values[i] = values[i] * inverse_rms * weight[i];
  team.write(out, values);
}

template <typename T>
__global__ void head_norm_backward_kernel(Matrix dy, Matrix x, Norm norm, Matrix dx) {
  const HeadTeam<T> team(x, norm);
  const Floats<kPack> input = team.read(x);
  const Floats<kPack> weight = team.weight();
  Floats<kPack> gradient = team.read(dy);
  for (int i = 0; i < kPack; ++i) gradient[i] *= weight[i];
  const float inverse_rms = rsqrtf(team.mean(input, input) + norm.eps);
  const float projection = team.mean(gradient, input) * inverse_rms * inverse_rms;
  for (int i = 0; i < kPack; ++i) gradient[i] = inverse_rms * (gradient[i] - (input[i] * projection));
  team.write(dx, gradient);
}

bool suits_teams(const Matrix& x, const Norm& norm) {
  return norm.width < x.columns && norm.width % kPack == 0 && kWarp % (norm.width / kPack) == 0 &&
         x.rows * x.columns / kPack <= UINT32_MAX;
}
Grid grid_of_teams(const Matrix& x) { return {ceil_div(x.rows * x.columns / kPack, kHeadThreads)}; }

}  // namespace

void add_rms_norm(const Matrix& x, const Matrix& branch, const Norm& norm, const Matrix& sum, const Matrix& out,
                  const Fp8Rows& fp8, Stream stream) {
  dispatch(x.dtype, packable({x, branch, sum, out}) && norm.width % kPack == 0, [&]<typename T, int N>() {
    if (N == kPack && branch.data == nullptr && suits_teams(x, norm))
      return launch<head_norm_kernel<T>>(grid_of_teams(x), kHeadThreads, stream, x, norm, sum, out);
    launch<add_rms_norm_kernel<T, N>>({x.rows, x.columns / norm.width}, threads_for(norm.width / N), stream, x, branch,
                                      norm, sum, out, fp8);
  });
}

void rms_norm_backward(const Matrix& dy, const Matrix& x, const Norm& norm, bool accumulate, const Matrix& dx,
                       const Fp8Rows& fp8, Stream stream) {
  dispatch(x.dtype, packable({dy, x, dx}) && norm.width % kPack == 0, [&]<typename T, int N>() {
    if (N == kPack && !accumulate && suits_teams(x, norm))
      return launch<head_norm_backward_kernel<T>>(grid_of_teams(x), kHeadThreads, stream, dy, x, norm, dx);
    launch<rms_norm_backward_kernel<T, N>>({x.rows, x.columns / norm.width}, threads_for(norm.width / N), stream, dy, x,
                                           norm, accumulate, dx, fp8);
  });
}

}  // namespace finetune::kernels
