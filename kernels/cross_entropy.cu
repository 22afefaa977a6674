#include "kernels/common/pack.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/cross_entropy.h"

namespace finetune::kernels {
namespace {

constexpr int kLossThreads = 512;

template <typename T, int N>
__global__ void __launch_bounds__(kLossThreads) cross_entropy_kernel(Matrix logits, CrossEntropy loss, float* losses) {
  T* row = row_of<T>(logits, blockIdx.x);
  const auto label = static_cast<int>(loss.labels[blockIdx.x]);
  const auto vocabulary = static_cast<int>(loss.vocabulary);
  const float cap = loss.soft_cap;
  const auto capped = [&](float logit) { return cap > 0 ? cap * tanhf(logit / cap) : logit; };
  const auto load_capped = [&](int column) {
    Floats<N> values = load<N>(row + column);
    for (int i = 0; i < N; ++i) values[i] = capped(values[i]);
    return values;
  };
  const float label_logit = capped(static_cast<float>(row[label]));  // read before the gradient replaces it

  // One read finds the largest logit and the sum of exponentials, which is rescaled whenever the largest grows.
  float largest = Max::kIdentity;
  float total = 0;
  for_packs<N>(vocabulary, [&](int column) {
    const Floats<N> values = load_capped(column);
    const float before = largest;
    for (int i = 0; i < N; ++i) largest = column + i < vocabulary ? fmaxf(largest, values[i]) : largest;
    total *= __expf(before - largest);
    for (int i = 0; i < N; ++i) total += column + i < vocabulary ? __expf(values[i] - largest) : 0;
  });
  const float row_largest = block_reduce<Max>(largest);
  const float log_total = row_largest + logf(block_reduce<Sum>(total * __expf(largest - row_largest)));
  if (threadIdx.x == 0) losses[blockIdx.x] = log_total - label_logit;
  if (loss.gradient_scale == 0) return;

  for_packs<N>(logits.columns, [&](int column) {
    Floats<N> values = load_capped(column);
    for (int i = 0; i < N; ++i) {
      const float slope = cap > 0 ? 1 - (values[i] * values[i] / (cap * cap)) : 1;
      const float error = __expf(values[i] - log_total) - (column + i == label ? 1.0F : 0.0F);
      values[i] = column + i < vocabulary ? error * slope * loss.gradient_scale : 0;
    }
    store(row + column, values);
  });
}

}  // namespace

void cross_entropy(const Matrix& logits, const CrossEntropy& loss, float* losses, Stream stream) {
  dispatch(logits.dtype, packable({logits}), [&]<typename T, int N>() {
    launch<cross_entropy_kernel<T, N>>({logits.rows}, threads_for(logits.columns / N, kLossThreads), stream, logits,
                                       loss, losses);
  });
}

}  // namespace finetune::kernels
