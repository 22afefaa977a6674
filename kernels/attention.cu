#include "kernels/attention.h"
#include "kernels/common/pack.cuh"
#include "kernels/common/reduce.cuh"

namespace finetune::kernels {
namespace {

constexpr int kScoreWarps = 4;  // one warp per row of scores; a row is a whole number of packs

// One row of scores, as its warp sees it.
struct ScoreRow {
  __device__ ScoreRow(const Matrix& scores, const ScoreMask& mask)
      : index((static_cast<int64_t>(blockIdx.x) * kScoreWarps) + (threadIdx.x / kWarp)),
        values(row_of<float>(scores, index)),
        scale(mask.scale),
        cap(mask.soft_cap) {
    const int64_t* span = mask.spans + (2 * (index / mask.group % mask.queries));
    const int64_t in_window = mask.window > 0 ? span[1] + 1 - mask.window : 0;
    first = static_cast<int>((span[0] > in_window ? span[0] : in_window) - mask.first_key);
    end = static_cast<int>((span[1] < mask.keys ? span[1] + 1 : mask.keys) - mask.first_key);
  }

  __device__ bool sees(int column) const { return column >= first && column < end; }
  __device__ bool sees_part_of_pack(int column) const { return column + kPack > first && column < end; }

  // The scores after scaling and the soft cap.
  __device__ Floats<kPack> pack(int column) const {
    Floats<kPack> scores = load<kPack>(values + column);
    for (int i = 0; i < kPack; ++i) scores[i] = cap > 0 ? cap * tanhf(scores[i] * (scale / cap)) : scores[i] * scale;
    return scores;
  }

  int64_t index;
  const float* values;
  float scale;
  float cap;
  int first = 0;
  int end = 0;
};

template <typename Body>
__device__ void for_lane_packs(int64_t columns, Body body) {
  for (int column = static_cast<int>(threadIdx.x % kWarp) * kPack; column < columns; column += kWarp * kPack)
    body(column);
}

template <typename T>
__global__ void attention_weights_kernel(Matrix scores, ScoreMask mask, Matrix weights, float* log_sum) {
  const ScoreRow row(scores, mask);
  float largest = Max::kIdentity;
  float total = 0;  // of exp(score - largest), rescaled whenever the largest grows
  for_lane_packs(scores.columns, [&](int column) {
    if (!row.sees_part_of_pack(column)) return;
    const Floats<kPack> values = row.pack(column);
    const float before = largest;
    for (int i = 0; i < kPack; ++i) largest = row.sees(column + i) ? fmaxf(largest, values[i]) : largest;
    total *= __expf(before - largest);
    for (int i = 0; i < kPack; ++i) total += row.sees(column + i) ? __expf(values[i] - largest) : 0;
  });
  float log_total = -INFINITY;
  if (row.first < row.end) {
    const float row_largest = warp_reduce<Max>(largest);
    log_total = row_largest + logf(warp_reduce<Sum>(total * __expf(largest - row_largest)));
  }
  if (threadIdx.x % kWarp == 0) log_sum[row.index] = log_total;

  for_lane_packs(scores.columns, [&](int column) {
    Floats<kPack> values = row.sees_part_of_pack(column) ? row.pack(column) : Floats<kPack>{};
    for (int i = 0; i < kPack; ++i) values[i] = row.sees(column + i) ? __expf(values[i] - log_total) : 0;
    store(row_of<T>(weights, row.index) + column, values);
  });
}

// With w the weights and s the capped scores: ds = w * (dw - d_out . out), and then back through the cap and the scale.
template <typename T>
__global__ void attention_weights_backward_kernel(Matrix scores, ScoreMask mask, AttentionResult result, Matrix weights,
                                                  Matrix d_scores) {
  const ScoreRow row(scores, mask);
  float dot = 0;
  if (row.first < row.end) {
    const T* out = row_of<T>(result.out, row.index);
    const T* d_out = row_of<T>(result.d_out, row.index);
    for (unsigned i = threadIdx.x % kWarp; i < result.out.columns; i += kWarp) {
      dot += static_cast<float>(out[i]) * static_cast<float>(d_out[i]);
    }
    dot = warp_reduce<Sum>(dot);
  }
  const float log_total = result.log_sum[row.index];

  for_lane_packs(scores.columns, [&](int column) {
    Floats<kPack> weight = {};
    Floats<kPack> gradient = {};
    if (row.sees_part_of_pack(column)) {
      const Floats<kPack> values = row.pack(column);
      const Floats<kPack> d_weight = load<kPack>(row_of<float>(result.d_weights, row.index) + column);
      for (int i = 0; i < kPack; ++i) {
        const float slope = row.cap > 0 ? 1 - (values[i] * values[i] / (row.cap * row.cap)) : 1;
        weight[i] = row.sees(column + i) ? __expf(values[i] - log_total) : 0;
        gradient[i] = weight[i] * (d_weight[i] - dot) * slope * row.scale;
      }
    }
    store(row_of<T>(weights, row.index) + column, weight);
    store(row_of<T>(d_scores, row.index) + column, gradient);
  });
}

__device__ float log_add_exp(float a, float b) { return fmaxf(a, b) + log1pf(__expf(-fabsf(a - b))); }

// One block per token. Each attention is weighted by its share of the sum of exponentials.
template <typename T, int N>
__global__ void merge_attention_kernel(Matrix other, Matrix other_log_sum, Matrix out, Matrix log_sum) {
  const int size = static_cast<int>(out.columns / log_sum.columns);
  const float* theirs = row_of<float>(other_log_sum, blockIdx.x);
  auto* ours = row_of<float>(log_sum, blockIdx.x);
  for_packs<N>(out.columns, [&](int column) {
    const float share = 1 / (1 + __expf(ours[column / size] - theirs[column / size]));
    const Floats<N> added = load<N>(row_of<T>(other, blockIdx.x) + column);
    Floats<N> values = load<N>(row_of<T>(out, blockIdx.x) + column);
    for (int i = 0; i < N; ++i) values[i] += share * (added[i] - values[i]);
    store(row_of<T>(out, blockIdx.x) + column, values);
  });
  __syncthreads();
  for_packs<1>(log_sum.columns, [&](int head) { ours[head] = log_add_exp(ours[head], theirs[head]); });
}

// A sink's value is zero, so the sink only takes its share of the softmax away.
template <typename T, int N>
__global__ void add_sinks_kernel(const float* sinks, Matrix out, Matrix log_sum) {
  const int size = static_cast<int>(out.columns / log_sum.columns);
  auto* ours = row_of<float>(log_sum, blockIdx.x);
  for_packs<N>(out.columns, [&](int column) {
    const float share = 1 / (1 + __expf(sinks[column / size] - ours[column / size]));
    Floats<N> values = load<N>(row_of<T>(out, blockIdx.x) + column);
    for (int i = 0; i < N; ++i) values[i] *= share;
    store(row_of<T>(out, blockIdx.x) + column, values);
  });
  __syncthreads();
  for_packs<1>(log_sum.columns, [&](int head) { ours[head] = log_add_exp(ours[head], sinks[head]); });
}

}  // namespace

void attention_weights(const Matrix& scores, const ScoreMask& mask, const Matrix& weights, float* log_sum,
                       Stream stream) {
  dispatch(weights.dtype, [&]<typename T>() {
    launch<attention_weights_kernel<T>>({scores.rows / kScoreWarps}, kScoreWarps * kWarp, stream, scores, mask, weights,
                                        log_sum);
  });
}

void attention_weights_backward(const Matrix& scores, const ScoreMask& mask, const AttentionResult& result,
                                const Matrix& weights, const Matrix& d_scores, Stream stream) {
  dispatch(weights.dtype, [&]<typename T>() {
    launch<attention_weights_backward_kernel<T>>({scores.rows / kScoreWarps}, kScoreWarps * kWarp, stream, scores, mask,
                                                 result, weights, d_scores);
  });
}

void merge_attention(const Matrix& other, const Matrix& other_log_sum, const Matrix& out, const Matrix& log_sum,
                     Stream stream) {
  const bool packed = packable({other, out}) && out.columns / log_sum.columns % kPack == 0;
  dispatch(out.dtype, packed, [&]<typename T, int N>() {
    launch<merge_attention_kernel<T, N>>({out.rows}, threads_for(out.columns / N), stream, other, other_log_sum, out,
                                         log_sum);
  });
}

void add_sinks(const float* sinks, const Matrix& out, const Matrix& log_sum, Stream stream) {
  dispatch(out.dtype, packable({out}) && out.columns / log_sum.columns % kPack == 0, [&]<typename T, int N>() {
    launch<add_sinks_kernel<T, N>>({out.rows}, threads_for(out.columns / N), stream, sinks, out, log_sum);
  });
}

}  // namespace finetune::kernels
