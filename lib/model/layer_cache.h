#pragma once

#include "weights/model_setup.h"

namespace finetune {

// What one layer remembers in generation. A layer has either keys or the other two.
struct LayerCache {
  Tensor keys;             // [cache positions, k and v]
  bool is_written = true;  // false: an earlier layer of this rank has written the same keys
  Tensor history;          // as in ops::Convolution
  Tensor states;           // of the delta rule, by slot
};

// The bytes for a rank's layers: so many for each cached token, and so many for the sequences' recurrent states.
int64_t bytes_per_cached_token(const ModelSetup& setup);
int64_t recurrent_state_bytes(const ModelSetup& setup, int64_t sequences);

// Divides that many bytes among the rank's layers.
std::vector<LayerCache> lay_out_cache(const ModelSetup& setup, int64_t sequences, int64_t tokens, const Tensor& bytes);

}  // namespace finetune
