#pragma once

#include "kernels/types.h"

namespace finetune::kernels {

constexpr int kLargestCachedHead = 512;

// A token's keys are the cache's rows table[entry - position] to table[entry], so sequences can share keys.
struct CachedAttention {
  Matrix cache;  // a row is [k, v], head after head
  const int64_t* table;
  const int64_t* entries;    // [tokens]
  const int64_t* positions;  // [tokens]
  int64_t head_size;
  int64_t window;  // 0 for none
  float scale;
  float soft_cap;      // 0 for none
  const float* sinks;  // optional, by query head: one more score, whose value is zero
};

// `q` and `out` are [tokens, heads * head_size]. With few tokens, each token's keys are split over several blocks,
// which write their results to `partials`.
void attend_to_cache(const Matrix& q, const CachedAttention& attention, float* partials, const Matrix& out,
                     Stream stream);
int64_t count_cached_attention_partials(const Matrix& q, const CachedAttention& attention);

}  // namespace finetune::kernels
