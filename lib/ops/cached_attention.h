#pragma once

#include "ops/attention_methods.h"

namespace finetune::ops {

// Each token is the last so far of its own row, whose keys lie in the cache from `place - position` to `place`.
struct CachedKeys {
  Tensor cache;      // a row is [k, v], head after head
  Tensor places;     // int64 [tokens]
  Tensor positions;  // likewise
};

// `q` and `out` are [tokens, heads * head_size].
void attend_to_cache(const Tensor& q, const CachedKeys& keys, int64_t head_size, const AttentionStyle& style,
                     const Tensor& out);

}  // namespace finetune::ops
