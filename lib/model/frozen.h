#pragma once

#include "model/setup.h"
#include "ops/four_bit.h"

namespace finetune {

// One module's frozen weight, as views of a layer's bytes. Its one job is to expand itself into a scratch matrix.
class FrozenMatrix {
 public:
  FrozenMatrix(ops::Arena& arena, const ModelSetup& setup, int64_t out, int64_t in);

  // `weight` is contiguous, on the same device and of the setup's type.
  void assign(const Tensor& weight) const;
  // out = weight * factor. Only a 4-bit weight takes a factor, or expands to FP8.
  void expand(const Tensor& out, double factor = 1) const;
  double magnitude_bound() const { return ops::magnitude_bound(four_bit_); }

  // Where it lies in the arena.
  ops::RowRange bytes() const { return bytes_; }

 private:
  Tensor dense_;
  ops::FourBit four_bit_;
  ops::RowRange bytes_;
};

// All of a layer's matrices, in one run of bytes that can be sharded and gathered without knowing what it holds.
struct FrozenLayer {
  static int64_t size(const ModelSetup& setup);
  FrozenLayer(const Tensor& storage, const ModelSetup& setup);

  Tensor bytes;
  ByProjection<std::vector<FrozenMatrix>> matrices;  // in the order of the projection's modules
};

}  // namespace finetune
