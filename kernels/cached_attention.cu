#include "kernels/cached_attention.h"
#include "kernels/common/reduce.cuh"
#include "kernels/common/tile.cuh"

// A block has one token, one key head with the query heads that share it, and one split of the token's keys.
//
// A *team* is the threads that together hold one key, a pack each: 16 threads for a head of 128. Beyond a head of 256,
// each thread has two packs: `Width` channels. The block's teams take
// the keys in turn, each with an online softmax for every query head, and are merged at the end. A second kernel merges
// the splits. CUDA graphs need a fixed number of splits, so a short sequence leaves the later splits empty.
namespace finetune::kernels {
namespace {

constexpr int kCacheThreads = 128;
constexpr int kKeysInFlight = 4;   // a team loads this many keys and values before using any
constexpr int kCacheBlocks = 512;  // one wave on an H100
constexpr int kMostSplits = 32;
constexpr int kLeastSplitKeys = 64;

struct CacheWork {
  int group;  // query heads per key head
  int heads;  // query heads per block
  int team;   // threads per team
  int splits;
  float* partials;  // [tokens, query heads, splits]: a head's weighted sum, then its largest score and sum of weights

  constexpr int blocks_to_a_group() const { return (group + heads - 1) / heads; }
};

CacheWork divide_work(const Matrix& q, const CachedAttention& attention) {
  const int64_t kv_width = attention.cache.columns / 2;
  CacheWork work{.group = static_cast<int>(q.columns / kv_width), .heads = 8, .team = 1};
  if (work.group <= 4) work.heads = work.group == 1 ? 1 : 4;
  while (work.team < kWarp && int64_t{work.team} * kPack < attention.head_size) work.team *= 2;
  if (attention.head_size > kWarp * kPack) work.heads = 4;
  const int64_t blocks = q.rows * (kv_width / attention.head_size) * work.blocks_to_a_group();
  work.splits = static_cast<int>(std::min<int64_t>(ceil_div(kCacheBlocks, blocks), kMostSplits));
  return work;
}

// How many keys a token attends to, and how many of those keys each split takes.
struct KeyCount {
  __device__ KeyCount(const CachedAttention& attention, int64_t token, int splits) {
    const int64_t seen = attention.positions[token] + 1;
    all = static_cast<int>(attention.window > 0 ? at_most(attention.window, seen) : seen);
    in_split = static_cast<int>(ceil_div(ceil_div(all, splits), kLeastSplitKeys)) * kLeastSplitKeys;
  }

  int all;
  int in_split;
};

// A thread's channels of a head, as they are stored.
template <typename T, int Width>
struct Channels {
  PackBits<T> packs[Width / kPack];

  // From `channel` on, with zeros after the head's end.
  template <bool Packed>
  __device__ static Channels read(const T* head, int channel, int size) {
    Channels read;
#pragma unroll
    for (int i = 0; i < Width / kPack; ++i) {
      const int first = channel + (i * kPack);
      if constexpr (Packed) {
        read.packs[i] = first < size ? PackBits<T>::at(head + first) : PackBits<T>{};
      } else {
        read.packs[i] = pack_elements(head + first, size - first);
      }
    }
    return read;
  }

  __device__ Floats<Width> floats() const {
    Floats<Width> values;
#pragma unroll
    for (int i = 0; i < Width; ++i) values[i] = packs[i / kPack].floats()[i % kPack];
    return values;
  }
};

// The dot product of each query with each key. A thread has some channels of each, and the whole team gets the sums.
template <typename T, int Width, int Heads>
__device__ void add_dot_products(const Floats<Width> (&queries)[Heads], const Channels<T, Width> (&keys)[kKeysInFlight],
                                 int team, float (&scores)[Heads][kKeysInFlight]) {
#pragma unroll
  for (int key = 0; key < kKeysInFlight; ++key) {
    const Floats<Width> channels = keys[key].floats();
#pragma unroll
    for (int head = 0; head < Heads; ++head) {
      for (int i = 0; i < Width; ++i) scores[head][key] += queries[head][i] * channels[i];
    }
  }
  for (int distance = team / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (auto& of_head : scores) {
      for (float& score : of_head) score += __shfl_xor_sync(0xFFFFFFFFU, score, distance);
    }
  }
}

// One query head's softmax over the keys so far, and this thread's channels of the weighted values.
template <int Width>
struct RunningSoftmax {
  float largest = Max::kIdentity;
  float total = 0;
  Floats<Width> sum = {};

  // A key that does not exist has a score of minus infinity.
  __device__ void add(const float (&scores)[kKeysInFlight], const Floats<Width> (&values)[kKeysInFlight]) {
    const float before = largest;
    for (const float score : scores) largest = fmaxf(largest, score);
    const float fade = __expf(before - largest);
    total *= fade;
    for (int i = 0; i < Width; ++i) sum[i] *= fade;
#pragma unroll
    for (int key = 0; key < kKeysInFlight; ++key) {
      const float weight = __expf(scores[key] - largest);
      total += weight;
      for (int i = 0; i < Width; ++i) sum[i] += weight * values[key][i];
    }
  }
};

// A sink's share of a softmax's total, where weights are relative to the `largest` score.
__device__ float sink_weight(const CachedAttention& attention, int64_t head, float largest) {
  return attention.sinks != nullptr ? __expf(attention.sinks[head] - largest) : 0;
}

// Merges the teams, and writes one head's result: to `out` if there is one split, and otherwise to `partial`.
template <typename T, int Width>
__device__ void merge_teams(const CachedAttention& attention, int head, const RunningSoftmax<Width>& own, int team,
                            float* partial, T* out) {
  const int size = static_cast<int>(attention.head_size);
  __shared__ Floats<Width> of_thread[kCacheThreads];
  const float largest = block_reduce<Max>(own.largest);
  const float fade = __expf(own.largest - largest);
  for (int i = 0; i < Width; ++i) of_thread[threadIdx.x][i] = own.sum[i] * fade;
  const float total = block_reduce<Sum>(threadIdx.x % team == 0 ? own.total * fade : 0);
  for (int channel = static_cast<int>(threadIdx.x); channel < size; channel += kCacheThreads) {
    float sum = 0;
    for (int thread = channel / Width; thread < kCacheThreads; thread += team)
      sum += of_thread[thread][channel % Width];
    if (partial != nullptr) {
      partial[channel] = sum;
    } else {
      out[channel] = static_cast<T>(sum / (total + sink_weight(attention, head, largest)));
    }
  }
  if (partial == nullptr || threadIdx.x != 0) return;
  partial[size] = largest;
  partial[size + 1] = total;
}

template <typename T, bool Packed, int Heads, int Width>
__global__ void __launch_bounds__(kCacheThreads, Heads* Width > 32 ? 2 : 4)
    cached_attention_kernel(Matrix q, CachedAttention attention, CacheWork work, Matrix out) {
  const int64_t token = blockIdx.x / work.splits;
  const auto split = static_cast<int>(blockIdx.x % work.splits);
  const KeyCount keys(attention, token, work.splits);
  const int first = split * keys.in_split;  // counted back from the token's own key
  const int end = at_most(first + keys.in_split, keys.all);
  if (first >= end) return;

  const auto size = static_cast<int>(attention.head_size);
  const auto kv_head = static_cast<int>(blockIdx.y / work.blocks_to_a_group());
  const int first_head = (kv_head * work.group) + (static_cast<int>(blockIdx.y % work.blocks_to_a_group()) * Heads);
  const int end_head = (kv_head + 1) * work.group;  // later heads repeat the last, and are not stored
  const int channel = static_cast<int>(threadIdx.x % work.team) * Width;
  const int own_key = static_cast<int>(threadIdx.x / work.team);
  const int teams = kCacheThreads / work.team;

  Floats<Width> queries[Heads];
#pragma unroll
  for (int head = 0; head < Heads; ++head) {
    const int64_t column = int64_t{at_most(first_head + head, end_head - 1)} * size;
    queries[head] = Channels<T, Width>::template read<Packed>(row_of<T>(q, token) + column, channel, size).floats();
  }

  // Cache rows are looked up one iteration ahead of their keys. Keys past the end repeat the last key.
  const int64_t* own_entry = attention.table + attention.entries[token];
  int positions[kKeysInFlight];
  const auto look_up = [&](int back) {
#pragma unroll
    for (int key = 0; key < kKeysInFlight; ++key) {
      positions[key] = static_cast<int>(*(own_entry - at_most(back + (key * teams) + own_key, end - 1)));
    }
  };
  look_up(first);

  RunningSoftmax<Width> softmax[Heads];
  for (int back = first; back < end; back += kKeysInFlight * teams) {
    Channels<T, Width> key_bits[kKeysInFlight];
    Channels<T, Width> value_bits[kKeysInFlight];
#pragma unroll
    for (int key = 0; key < kKeysInFlight; ++key) {
      const T* entry = row_of<T>(attention.cache, positions[key]) + (int64_t{kv_head} * size);
      key_bits[key] = Channels<T, Width>::template read<Packed>(entry, channel, size);
      value_bits[key] = Channels<T, Width>::template read<Packed>(entry + (attention.cache.columns / 2), channel, size);
    }
    look_up(back + (kKeysInFlight * teams));

    float scores[Heads][kKeysInFlight] = {};
    add_dot_products(queries, key_bits, work.team, scores);

    Floats<Width> values[kKeysInFlight];
#pragma unroll
    for (int key = 0; key < kKeysInFlight; ++key) values[key] = value_bits[key].floats();
#pragma unroll
    for (int head = 0; head < Heads; ++head) {
#pragma unroll
      for (int key = 0; key < kKeysInFlight; ++key) {
        float& score = scores[head][key];
        score *= attention.scale;
        if (attention.soft_cap > 0) score = attention.soft_cap * tanhf(__fdividef(score, attention.soft_cap));
        if (back + (key * teams) + own_key >= end) score = -INFINITY;
      }
      softmax[head].add(scores[head], values);
    }
  }

#pragma unroll
  for (int head = 0; head < Heads; ++head) {
    if (first_head + head >= end_head) break;
    const int64_t index = (token * (q.columns / size)) + first_head + head;
    merge_teams(attention, first_head + head, softmax[head], work.team,
                work.splits > 1 ? work.partials + (((index * work.splits) + split) * (size + 2)) : nullptr,
                row_of<T>(out, token) + (int64_t{first_head + head} * size));
  }
}

// A block has one token and one query head, and a thread one channel.
template <typename T>
__global__ void merge_splits_kernel(CachedAttention attention, CacheWork work, Matrix out) {
  const int64_t size = attention.head_size;
  if (threadIdx.x >= size) return;
  const KeyCount keys(attention, blockIdx.x, work.splits);
  const auto used = static_cast<int>(ceil_div(keys.all, keys.in_split));
  const float* first = work.partials + (((int64_t{blockIdx.x} * gridDim.y) + blockIdx.y) * work.splits * (size + 2));

  float largest = Max::kIdentity;
#pragma unroll 8
  for (int split = 0; split < used; ++split) largest = fmaxf(largest, first[(split * (size + 2)) + size]);
  float sum = 0;
  float total = sink_weight(attention, blockIdx.y, largest);
#pragma unroll 8
  for (int split = 0; split < used; ++split) {
    const float* partial = first + (split * (size + 2));
    const float fade = __expf(partial[size] - largest);
    sum += fade * partial[threadIdx.x];
    total += fade * partial[size + 1];
  }
  row_of<T>(out, blockIdx.x)[(blockIdx.y * size) + threadIdx.x] = static_cast<T>(sum / total);
}

}  // namespace

int64_t count_cached_attention_partials(const Matrix& q, const CachedAttention& attention) {
  const int splits = divide_work(q, attention).splits;
  return splits > 1 ? q.rows * (q.columns / attention.head_size) * splits * (attention.head_size + 2) : 0;
}

void attend_to_cache(const Matrix& q, const CachedAttention& attention, float* partials, const Matrix& out,
                     Stream stream) {
  CacheWork work = divide_work(q, attention);
  work.partials = partials;
  const int64_t heads = q.columns / attention.head_size;
  const auto run = [&]<typename T, bool Packed, int Heads, int Width = kPack>() {
    work.heads = Heads;
    launch<cached_attention_kernel<T, Packed, Heads, Width>>(
        {q.rows * work.splits, heads / work.group * work.blocks_to_a_group()}, kCacheThreads, stream, q, attention,
        work, out);
  };
  dispatch(q.dtype, [&]<typename T>() {
    const bool packed = packable({q, attention.cache}) && attention.head_size % kPack == 0;
    if (attention.head_size > kWarp * kPack) {
      packed ? run.template operator()<T, true, 4, 2 * kPack>() : run.template operator()<T, false, 1, 2 * kPack>();
    } else if (!packed) {
      run.template operator()<T, false, 1>();
    } else if (work.heads == 1) {
      run.template operator()<T, true, 1>();
    } else if (work.heads == 4) {
      run.template operator()<T, true, 4>();
    } else {
      run.template operator()<T, true, 8>();
    }
    if (work.splits == 1) return;
    launch<merge_splits_kernel<T>>({q.rows, heads}, threads_for(attention.head_size, kLargestCachedHead), stream,
                                   attention, work, out);
  });
}

}  // namespace finetune::kernels
