#pragma once

#include "vision/pass.h"
#include "weights/weight_reader.h"

namespace finetune::vision {

// Brings a tower's weights from the files into an arena. Without files, the arena is on the meta device, and measures.
// Names are given without the "model." that some checkpoints have in front.
class Reader {
 public:
  Reader(const Architecture& model, const WeightFiles* files, ops::Arena& arena, at::ScalarType dtype);

  const Fields& file() const { return setup_.architecture.vision.value().file; }  // config.json
  int64_t decoder_width() const { return setup_.architecture.hidden; }

  bool has(const std::string& name) const { return files_ != nullptr && files_->has(full_name(name)); }
  // On the host, in the files' type.
  Tensor stored(const std::string& name, at::IntArrayRef shape);
  // A module's weight on the host, dequantised if need be.
  Tensor stored_matrix(const std::string& module, int64_t out, int64_t in);
  float number(const std::string& name);

  // These copy to the arena. A matrix is the tensor's first dimension by all the others, in the compute type.
  Tensor hold_matrix(const Tensor& stored);
  Tensor hold_floats(const Tensor& stored);

  Tensor floats(const std::string& name, int64_t count) { return hold_floats(stored(name, {count})); }
  Linear linear(const std::string& module, int64_t out, int64_t in, bool has_bias = true);
  LayerNorm layer_norm(const std::string& module, int64_t width, double eps);
  ops::Norm weightless_norm(int64_t width, double eps);

  int64_t largest_weight() const { return largest_; }  // in elements

 private:
  std::string full_name(const std::string& name) const;
  Tensor hold(const Tensor& stored, at::ScalarType dtype);

  ModelSetup setup_;
  const WeightFiles* files_;
  std::vector<std::string> names_;
  ops::Arena& arena_;
  at::ScalarType dtype_;
  int64_t largest_ = 0;
};

// For the keys of vision_config. The limits keep every product of sizes within 64 bits.
constexpr int64_t kMostWidth = 1 << 15;
constexpr int64_t kMostCount = 1 << 8;
[[noreturn]] void refuse(const Fields& config, const std::string& key, const std::string& reason);
// Refuses any other value of the key.
void require(const Fields& config, const std::string& key, const Json& value);
// The width of a head, where the heads divide the tower's width.
int64_t divide_into_heads(const Fields& config, const Shape& shape);
double read_rope_theta(const Fields& config, const Shape& shape, double usual);

}  // namespace finetune::vision
