#pragma once

#include <array>
#include <map>

#include "ops/memory.h"
#include "ops/side_stream.h"

namespace finetune {

// Parks one pass's activations in host memory, layer by layer. Two buffers on the device serve the layers by turns,
// so that one is copied while the other is computed on.
class Offload {
 public:
  // `bytes` is the most that a layer keeps.
  Offload(ops::Arena& device, ops::Arena& host, int64_t bytes);

  // Where the layer's forward pass is to keep its activations. They are valid again after fetch().
  ops::Arena open(int64_t layer) const;
  void store(int64_t layer, const ops::Arena& filled);

  // Does nothing for a layer that was not stored, or is on its way.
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
