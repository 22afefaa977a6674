#include "kernels/cached_attention.h"
#include "kernels/common/pack.cuh"
#include "kernels/common/reduce.cuh"

// One block a token and head. Its warps take the keys by turns, each with a running softmax, and are merged at the end.
namespace finetune::kernels {
namespace {

constexpr int kCacheWarps = 16;
constexpr int kLaneChannels = kLargestCachedHead / kWarp;

template <typename T>
__global__ void __launch_bounds__(kCacheWarps* kWarp)
    cached_attention_kernel(Matrix q, CachedAttention attention, Matrix out) {
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const int warp = static_cast<int>(threadIdx.x / kWarp);
  const int64_t size = attention.head_size;
  const int64_t kv_width = attention.cache.columns / 2;
  const int64_t kv_column = blockIdx.y / (q.columns / kv_width) * size;
  const auto load_head = [&](const T* head) {
    Floats<kLaneChannels> values;
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      const int channel = lane + (i * kWarp);
      values[i] = channel < size ? static_cast<float>(head[channel]) : 0;
    }
    return values;
  };
  const Floats<kLaneChannels> query = load_head(row_of<T>(q, blockIdx.x) + (blockIdx.y * size));
  const int64_t seen = attention.positions[blockIdx.x] + 1;
  const int64_t keys = attention.window > 0 && attention.window < seen ? attention.window : seen;

  float largest = Max::kIdentity;
  float total = 0;
  Floats<kLaneChannels> sum = {};
  for (int64_t back = warp; back < keys; back += kCacheWarps) {
    const T* entry = row_of<T>(attention.cache, attention.table[attention.entries[blockIdx.x] - back]) + kv_column;
    const Floats<kLaneChannels> key = load_head(entry);
    const Floats<kLaneChannels> value = load_head(entry + kv_width);
    float score = 0;
    for (int i = 0; i < kLaneChannels; ++i) score += query[i] * key[i];
    score = warp_reduce<Sum>(score) * attention.scale;
    if (attention.soft_cap > 0) score = attention.soft_cap * tanhf(score / attention.soft_cap);

    const float fade = __expf(fminf(largest - score, 0));
    largest = fmaxf(largest, score);
    const float weight = __expf(score - largest);
    total = (total * fade) + weight;
    for (int i = 0; i < kLaneChannels; ++i) sum[i] = (sum[i] * fade) + (weight * value[i]);
  }

  __shared__ float of_warp[kCacheWarps][kLargestCachedHead];
  const float fade = __expf(largest - block_reduce<Max>(largest));
  const float share = fade / block_reduce<Sum>(lane == 0 ? total * fade : 0);
  for (int i = 0; i < kLaneChannels; ++i) of_warp[warp][lane + (i * kWarp)] = sum[i] * share;
  __syncthreads();
  if (threadIdx.x >= size) return;
  float result = 0;
  for (const auto& part : of_warp) result += part[threadIdx.x];
  row_of<T>(out, blockIdx.x)[(blockIdx.y * size) + threadIdx.x] = static_cast<T>(result);
}

}  // namespace

void attend_to_cache(const Matrix& q, const CachedAttention& attention, const Matrix& out, Stream stream) {
  dispatch(q.dtype, [&]<typename T>() {
    launch<cached_attention_kernel<T>>({q.rows, q.columns / attention.head_size}, kCacheWarps * kWarp, stream, q,
                                       attention, out);
  });
}

}  // namespace finetune::kernels
