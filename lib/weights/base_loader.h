#pragma once

#include <set>

#include "weights/base_weights.h"
#include "weights/weight_reader.h"

namespace finetune {

// Fills a rank's frozen weights, quantising tensor by tensor, so that the 16-bit model never sits whole in memory.
// The disk reads a layer ahead.
class BaseLoader {
 public:
  BaseLoader(WeightReader& reader, BaseWeights& weights);

  void load();

  // What loading allocates on the device for a while.
  static int64_t workspace_bytes(const ModelSetup& setup);

 private:
  Tensor read(const std::string& name, at::IntArrayRef shape);
  void load_table(const std::string& module, const Tensor& table);
  void load_norm(const std::string& name, const Tensor& weight, int64_t width);
  void load_vectors(int64_t layer);
  void load_matrices(int64_t layer);
  void refuse_unread_tensors() const;

  WeightReader& reader_;
  const WeightFiles& files_;
  BaseWeights& weights_;
  const ModelSetup& setup_;
  const Architecture& model_;
  std::set<std::string> read_;
};

}  // namespace finetune
