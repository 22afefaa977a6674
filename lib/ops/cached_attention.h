#pragma once

#include "ops/attention_methods.h"

namespace finetune::ops {

// A token's keys are the cache's rows table[entry - position] to table[entry]. So rows can share keys.
struct CachedKeys {
  Tensor cache;      // a row is [k, v], head after head
  Tensor table;      // int64
  Tensor entries;    // int64 [tokens]
  Tensor positions;  // likewise
};

// `q` and `out` are [tokens, heads * head_size].
void attend_to_cache(const Tensor& q, const CachedKeys& keys, int64_t head_size, const AttentionStyle& style,
                     const Tensor& out);

}  // namespace finetune::ops
