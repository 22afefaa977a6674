#pragma once

#include <array>
#include <vector>

#include "dist/group.h"
#include "ops/rowwise.h"
#include "ops/streams.h"
#include "weights/model_setup.h"

namespace finetune {

// Where a rank's frozen layers lie.
struct BaseArenas {
  ops::Arena& device;
  ops::Arena& host;     // pinned, for the streamed layers
  ops::Arena& buffers;  // on the device. Unlike the other two, not shared with other models
};

// Holds a rank's frozen layers as plain bytes, and brings to the device those that are not there whole: a streamed
// layer from host memory, and a sharded layer from the other ranks. A layer may be both. The layers that are fetched
// take turns in two buffers, so that one arrives while the other is in use.
class LayerFetcher {
 public:
  struct Sizes {
    int64_t streamed = 0;  // in host memory
    int64_t buffers = 0;
  };
  // `layer_sizes` has the whole size of each of the rank's layers.
  static Sizes measure(const ModelSetup& setup, std::span<const int64_t> layer_sizes);

  // `group` gathers the shards, and may be null with one shard or in a dry run.
  LayerFetcher(const ModelSetup& setup, std::vector<int64_t> layer_sizes, const BaseArenas& arenas, Group* group);

  std::span<const int64_t> layer_sizes() const { return sizes_; }
  // Where the whole layer is, after await(). While loading, where the layer is put together before store().
  const Tensor& bytes(int64_t layer) const { return held(layer).whole; }
  ops::RowRange own_part(int64_t layer) const;
  void store(int64_t layer) const;

  // All the ranks of a group make the same calls to these two. A fetch starts behind the current stream's work, which
  // must include every read of the layers that came before `layer`.
  void await(int64_t layer);
  // Starts on the first two layers to be fetched from `layer` on.
  void prefetch(int64_t layer, ops::Direction direction);

 private:
  struct Held {
    Tensor own;       // this rank's shard, on the device or on the host
    Tensor whole;     // `own`, or the start of a buffer
    int buffer = -1;  // if the layer is fetched
  };

  struct Buffer {
    ops::SideStream stream;
    int64_t layer = -1;  // that the buffer holds, or will hold
    Group::Wait wait;
  };

  const Held& held(int64_t layer) const { return layers_[layer - setup_.layers.first]; }
  void fetch(int64_t layer);

  const ModelSetup& setup_;
  Group* group_;
  std::vector<int64_t> sizes_;
  std::vector<Held> layers_;
  std::vector<Buffer> buffers_;
};

}  // namespace finetune
