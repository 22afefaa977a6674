#include "kernels/common/pack.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/routing.h"

// No kernel here uses atomics, so every sum has a fixed order.
namespace finetune::kernels {
namespace {

constexpr int kRoutingWarps = 4;  // each takes one token
constexpr int kSortThreads = 512;

__device__ int64_t token_of_warp() {
  return (static_cast<int64_t>(blockIdx.x) * kRoutingWarps) + (threadIdx.x / kWarp);
}

// Each round takes the best expert that ranks after the last round's. Indices are compared as floats, which is exact.
template <typename T>
__global__ void route_kernel(Routing routing) {
  const int64_t token = token_of_warp();
  if (token >= routing.logits.rows) return;
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const int experts = static_cast<int>(routing.logits.columns);
  const T* logits = row_of<T>(routing.logits, token);
  float last = INFINITY;
  int last_expert = -1;
  float largest = 0;
  int own = 0;  // lane j has the j-th choice
  for (int round = 0; round < routing.chosen; ++round) {
    float best = Max::kIdentity;
    int best_expert = experts;
    for (int expert = lane; expert < experts; expert += kWarp) {
      const float logit = fmaxf(static_cast<float>(logits[expert]), Max::kIdentity);  // so that NaN ranks too
      const bool is_left = logit < last || (logit == last && expert > last_expert);
      if (!is_left || (logit <= best && best_expert < experts)) continue;
      best = logit;
      best_expert = expert;
    }
    last = warp_reduce<Max>(best);
    last_expert = static_cast<int>(-warp_reduce<Max>(-static_cast<float>(best == last ? best_expert : experts)));
    if (round == 0) largest = last;
    if (round == lane) own = last_expert;
  }

  float total = 0;
  for (int expert = lane; expert < experts; expert += kWarp)
    total += expf(static_cast<float>(logits[expert]) - largest);
  total = warp_reduce<Sum>(total);
  const float weight = lane < routing.chosen ? expf(static_cast<float>(logits[own]) - largest) : 0;
  const float of_chosen = warp_reduce<Sum>(weight);
  if (lane == 0) routing.log_sums[token] = largest + logf(total);
  if (lane >= routing.chosen) return;
  routing.choices[(token * routing.chosen) + lane] = own;
  routing.weights[(token * routing.chosen) + lane] = weight / (routing.renormalise ? of_chosen : total);
}

// For a softmax p with the gradient g, the logits get p (g - <p, g>). Here that applies once to the weights, whose g is
// zero outside the chosen experts, and once to the slopes.
template <typename T>
__global__ void route_backward_kernel(Routing routing, const float* d_weights, const float* slopes,
                                      const int64_t* repeats, Matrix d_logits) {
  const int64_t token = token_of_warp();
  if (token >= routing.logits.rows) return;
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const int experts = static_cast<int>(routing.logits.columns);
  const int64_t first = token * routing.chosen;
  const auto probability = [&](int expert) {
    return expf(static_cast<float>(row_of<T>(routing.logits, token)[expert]) - routing.log_sums[token]);
  };
  const float mean =
      warp_reduce<Sum>(lane < routing.chosen ? routing.weights[first + lane] * d_weights[first + lane] : 0);
  float mean_slope = 0;
  for (int expert = lane; slopes != nullptr && expert < experts; expert += kWarp)
    mean_slope += probability(expert) * slopes[expert];
  mean_slope = warp_reduce<Sum>(mean_slope);
  const float times = repeats != nullptr ? static_cast<float>(repeats[token]) : 1;

  for (int expert = lane; expert < experts; expert += kWarp) {
    float gradient = routing.renormalise ? 0 : -probability(expert) * mean;
    for (int64_t slot = first; slot < first + routing.chosen; ++slot) {
      if (routing.choices[slot] == expert) gradient = routing.weights[slot] * (d_weights[slot] - mean);
    }
    if (slopes != nullptr) gradient += times * probability(expert) * (slopes[expert] - mean_slope);
    row_of<T>(d_logits, token)[expert] = static_cast<T>(gradient);
  }
}

// A block has one expert.
template <typename T>
__global__ void count_choices_kernel(Routing routing, const int64_t* repeats, float* counts, float* probabilities) {
  const int expert = static_cast<int>(blockIdx.x);
  float count = 0;
  float probability = 0;
  for (int64_t token = threadIdx.x; token < routing.logits.rows; token += blockDim.x) {
    const float times = repeats != nullptr ? static_cast<float>(repeats[token]) : 1;
    for (int j = 0; j < routing.chosen; ++j)
      count += routing.choices[(token * routing.chosen) + j] == expert ? times : 0;
    if (probabilities == nullptr) continue;
    probability += times * expf(static_cast<float>(row_of<T>(routing.logits, token)[expert]) - routing.log_sums[token]);
  }
  count = block_reduce<Sum>(count);
  probability = block_reduce<Sum>(probability);
  if (threadIdx.x != 0) return;
  counts[expert] += count;
  if (probabilities != nullptr) probabilities[expert] += probability;
}

// A counting sort. A block has one expert, and each thread a run of the slots. The expert starts after all the slots of
// lower experts, and a thread's slots follow those of the threads before it. Counts are below 2^24, and so exact.
__global__ void sort_slots_kernel(const int32_t* choices, ExpertSlots sorted) {
  __shared__ int of_thread[kSortThreads];
  const int expert = static_cast<int>(blockIdx.x);
  const int thread = static_cast<int>(threadIdx.x);
  const int length = static_cast<int>(ceil_div(sorted.count, blockDim.x));
  const int end = at_most((thread + 1) * length, sorted.count);
  int lower = 0;
  int own = 0;
  for (int slot = thread * length; slot < end; ++slot) {
    lower += choices[slot] < expert ? 1 : 0;
    own += choices[slot] == expert ? 1 : 0;
  }
  of_thread[thread] = own;
  int next = static_cast<int>(block_reduce<Sum>(static_cast<float>(lower)));  // also the barrier for of_thread
  if (thread == 0) sorted.offsets[expert] = next;
  if (thread == 0 && expert == 0) sorted.offsets[sorted.experts] = sorted.count;
  if (own == 0) return;
  for (int before = 0; before < thread; ++before) next += of_thread[before];
  for (int slot = thread * length; slot < end; ++slot) {
    if (choices[slot] == expert) sorted.slots[next++] = slot;
  }
}

template <typename T, int N>
__global__ void sum_slots_kernel(Matrix by_slot, int chosen, float scale, Matrix residual, Matrix out) {
  for_packs<N>(out.columns, [&](int column) {
    Floats<N> sum = {};
#pragma unroll 4
    for (int j = 0; j < chosen; ++j) {
      const Floats<N> values = load<N>(row_of<T>(by_slot, (static_cast<int64_t>(blockIdx.x) * chosen) + j) + column);
      for (int i = 0; i < N; ++i) sum[i] += values[i];
    }
    Floats<N> result = residual.data != nullptr ? load<N>(row_of<T>(residual, blockIdx.x) + column) : Floats<N>{};
    for (int i = 0; i < N; ++i) result[i] += scale * sum[i];
    store(row_of<T>(out, blockIdx.x) + column, result);
  });
}

}  // namespace

void route(const Routing& routing, Stream stream) {
  dispatch(routing.logits.dtype, [&]<typename T>() {
    launch<route_kernel<T>>({ceil_div(routing.logits.rows, kRoutingWarps)}, kRoutingWarps * kWarp, stream, routing);
  });
}

void route_backward(const Routing& routing, const float* d_weights, const float* slopes, const int64_t* repeats,
                    const Matrix& d_logits, Stream stream) {
  dispatch(d_logits.dtype, [&]<typename T>() {
    launch<route_backward_kernel<T>>({ceil_div(d_logits.rows, kRoutingWarps)}, kRoutingWarps * kWarp, stream, routing,
                                     d_weights, slopes, repeats, d_logits);
  });
}

void count_choices(const Routing& routing, const int64_t* repeats, float* counts, float* probabilities, Stream stream) {
  dispatch(routing.logits.dtype, [&]<typename T>() {
    launch<count_choices_kernel<T>>({routing.logits.columns}, threads_for(routing.logits.rows), stream, routing,
                                    repeats, counts, probabilities);
  });
}

void sort_slots(const int32_t* choices, const ExpertSlots& sorted, Stream stream) {
  launch<sort_slots_kernel>({sorted.experts}, threads_for(ceil_div(sorted.count, kPack), kSortThreads), stream, choices,
                            sorted);
}

void sum_slots(const Matrix& by_slot, float scale, const Matrix& residual, const Matrix& out, Stream stream) {
  dispatch(out.dtype, packable({by_slot, residual, out}), [&]<typename T, int N>() {
    launch<sum_slots_kernel<T, N>>({out.rows}, threads_for(out.columns / N), stream, by_slot,
                                   static_cast<int>(by_slot.rows / out.rows), scale, residual, out);
  });
}

}  // namespace finetune::kernels
