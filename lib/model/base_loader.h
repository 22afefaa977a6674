#pragma once

#include <c10/core/Event.h>

#include <set>

#include "model/base_weights.h"
#include "model/weight_files.h"

namespace finetune {

// Fills a rank's frozen weights, quantising tensor by tensor, so that the 16-bit model never sits whole in memory.
// The disk reads a layer ahead, and the host stages one piece while the GPU copies and quantises the one before.
class BaseLoader {
 public:
  BaseLoader(const WeightFiles& files, BaseWeights& weights);

  void load();

  // What loading allocates on the device for a while.
  static int64_t workspace_bytes(const ModelSetup& setup);

 private:
  struct Stage {
    Tensor pinned;
    c10::Event copied{at::kCUDA};
  };

  Tensor read(const std::string& name, at::IntArrayRef shape);
  void transfer(const Tensor& mapped, const Tensor& target);
  void load_table(const std::string& name, const Tensor& table);
  void load_norm(const std::string& name, const Tensor& weight, int64_t width);
  void load_vectors(int64_t layer);
  void load_matrices(int64_t layer);
  void refuse_unread_tensors() const;

  const WeightFiles& files_;
  BaseWeights& weights_;
  const ModelSetup& setup_;
  const Architecture& model_;
  std::array<Stage, 2> stages_;
  size_t pieces_ = 0;
  std::set<std::string> read_;
};

}  // namespace finetune
