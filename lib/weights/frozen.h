#pragma once

#include <variant>

#include "ops/eight_bit.h"
#include "ops/four_bit.h"
#include "weights/model_setup.h"

namespace finetune {

// One module's frozen weight, as views of a layer's bytes. Its main job is to expand itself into a scratch matrix.
class FrozenMatrix {
 public:
  using Form = std::variant<Tensor, ops::FourBit, ops::EightBit>;

  // Without a quantization it is dense, in `dtype`.
  FrozenMatrix(ops::Arena& arena, const std::optional<QuantizationConfig>& quantization, at::ScalarType dtype,
               int64_t out, int64_t in);
  // With memory of its own.
  static FrozenMatrix alone(at::Device device, const std::optional<QuantizationConfig>& quantization,
                            at::ScalarType dtype, int64_t out, int64_t in);

  // `weight` is contiguous and on the same device.
  void assign(const Tensor& weight) const;
  // out = weight * factor. Only a 4-bit weight takes a factor, or expands to FP8.
  void expand(const Tensor& out, double factor = 1) const;
  // A new float32 matrix.
  Tensor expanded() const;
  // y = x weight', without expanding. Not for 8 bits.
  void multiply(const Tensor& x, const Tensor& y) const;
  double magnitude_bound() const { return ops::magnitude_bound(std::get<ops::FourBit>(form_)); }

  const Form& form() const { return form_; }
  at::IntArrayRef shape() const { return shape_; }
  // Where it lies in the arena.
  ops::RowRange bytes() const { return bytes_; }

 private:
  std::array<int64_t, 2> shape_;
  at::Device device_;
  ops::RowRange bytes_;
  Form form_;
};

// All of a layer's matrices, in one run of bytes that can be sharded and gathered without knowing what it holds.
struct FrozenLayer {
  static int64_t size(const ModelSetup& setup, int64_t layer);
  FrozenLayer(const Tensor& storage, const ModelSetup& setup, int64_t layer);

  Tensor bytes;
  ByProjection<std::vector<FrozenMatrix>> matrices;  // in the order of the projection's modules
};

}  // namespace finetune
