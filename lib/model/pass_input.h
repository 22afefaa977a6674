#pragma once

#include <optional>

#include "data/packing.h"
#include "ops/memory.h"
#include "ops/rope.h"
#include "weights/model_setup.h"

namespace finetune {

// In generation: where a pass's keys and values are kept.
struct CacheUse {
  Tensor layers;  // [this rank's layers, places, k and v]
  Tensor places;  // int64 [tokens]
  Tensor table;   // these two as in CachedKeys
  Tensor entries;
  bool decoding;  // the rows' earlier tokens are in the cache, and the pass attends to that
};

// A pass on the device, with what all its layers share.
struct PassInput {
  PassInput(const Pass& pass, const ModelSetup& setup, ops::Arena& arena);

  int64_t tokens() const { return input_ids.size(0); }

  Tensor input_ids;  // int64, like the next seven
  Tensor positions;
  Tensor row_lengths;  // by token, for NEFTune alone
  Tensor dropout_keys;
  Tensor label_tokens;
  Tensor labels;
  Tensor label_dropout_keys;
  Tensor label_counts;              // undefined if all are 1
  bool branches;                    // some token may predict several labels
  Tensor query_scales;              // float32, if the architecture has a query_gain
  std::vector<ops::Angles> angles;  // for each of the architecture's ropes
  ops::Attention attention;
  std::optional<CacheUse> cache;
};

// An int64 vector in the arena.
Tensor place_integers(std::span<const int64_t> values, ops::Arena& arena);

}  // namespace finetune
