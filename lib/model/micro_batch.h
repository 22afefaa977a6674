#pragma once

#include <array>
#include <map>
#include <optional>

#include "data/packing.h"
#include "model/layer_cache.h"
#include "ops/recurrence.h"
#include "ops/rowwise.h"
#include "ops/streams.h"
#include "ops/tensors.h"
#include "weights/model_setup.h"

namespace finetune {

// In generation: where a micro-batch's keys and values are kept.
struct CacheUse {
  std::span<const LayerCache> layers;  // this rank's
  Tensor positions;                    // int64 [tokens]: where in the cache each token goes
  Tensor table;                        // `table` and `entries` are as in ops::CachedKeys
  Tensor entries;
  bool decoding;  // the rows' earlier tokens are in the cache, and attention reads them there
};

// What flows between layers beside the residual stream, with a row for each token. Each is undefined in a model without
// it. A gradient starts as zeros on the last stage.
struct SharedValues {
  Tensor keys;  // the k and v that some layers give to later layers
  Tensor d_keys;
  Tensor layer_inputs;
  Tensor d_layer_inputs;  // only if the embedding trains
  Tensor deep_features;   // see place_pictures
};

// A micro-batch's inputs on the device, which all the layers share.
struct MicroBatchInput {
  MicroBatchInput(const MicroBatch& micro_batch, const ModelSetup& setup, ops::Arena& arena);

  int64_t tokens() const { return input_ids.size(0); }

  Tensor input_ids;  // int64, like the next eight
  Tensor positions;
  Tensor row_lengths;  // by token, for NEFTune alone
  Tensor dropout_keys;
  Tensor label_tokens;
  Tensor labels;
  Tensor label_dropout_keys;
  Tensor label_counts;                    // undefined if all are 1
  Tensor token_counts;                    // likewise, and undefined in a model without experts
  bool branches;                          // some token may predict several labels
  Tensor query_scales;                    // float32, if the architecture has a query_gain
  std::vector<ops::Angles> angles;        // for each of the architecture's ropes
  Tensor looked_up;                       // on the first stage: the tokens' rows of the table of layer inputs
  std::vector<ops::Attention> attention;  // for each of the setup's
  std::optional<ops::TokenOrder> order;   // in a recurrent model
  std::vector<ViewTokens> views;
  SharedValues shared;
  std::optional<CacheUse> cache;
};

// Copies the values to an int64 vector in the arena.
Tensor place_integers(std::span<const int64_t> values, ops::Arena& arena);

// Offloads one micro-batch's activations to host memory, layer by layer. The layers use two buffers on the device in
// turn, so that one buffer is copied while the other is in use.
class Offload {
 public:
  // `bytes` is the most that a layer keeps.
  Offload(ops::Arena& device, ops::Arena& host, int64_t bytes);

  // Where the layer's forward pass is to keep its activations. The activations are valid again after fetch().
  ops::Arena open(int64_t layer) const;
  void store(int64_t layer, const ops::Arena& filled);

  // Does nothing for a layer that was not stored, or is already being copied.
  void prefetch(int64_t layer);
  void fetch(int64_t layer);

 private:
  struct Buffer {
    ops::Tensor bytes;
    ops::SideStream stream;
  };

  ops::Arena& host_;
  std::array<Buffer, 2> buffers_;
  std::map<int64_t, ops::Tensor> stored_;
};

}  // namespace finetune
