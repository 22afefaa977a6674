#pragma once

#include <array>
#include <set>
#include <vector>

#include "dist/collective/group.h"
#include "ops/norm.h"
#include "weights/frozen.h"
#include "weights/weight_reader.h"

namespace finetune {

// What a layer has besides its matrices. Every rank that runs the layer holds these whole.
struct LayerVectors {
  ops::Norm input;            // each norm exists only where the architecture has it
  ops::Norm middle;           // before the MLP
  std::vector<ops::Norm> qk;  // side by side over the columns of q and k
  ops::Norm attention_branch;
  ops::Norm mlp_branch;
  ByProjection<Tensor> biases;
};

// The part of the frozen base that one rank holds: a range of layers, or a shard of each.
class BaseWeights {
 public:
  // `group` gathers the shards. It may be null if there is one shard, and in a dry run.
  // A tied head gets a matrix of its own if it is to be `untied`.
  BaseWeights(const ModelSetup& setup, bool untied, ops::Arena& arena, Group* group);

  // Every rank must make the same calls to these two. With shards, a layer lasts until the next but one is asked for.
  const FrozenLayer& layer(int64_t index);
  void prefetch(int64_t index);

  const LayerVectors& vectors(int64_t index) const { return vectors_[index - setup_.layers.first]; }
  int64_t bytes() const { return bytes_; }

  Tensor embedding;  // [vocabulary, padded with zero rows; hidden], on the first stage
  Tensor head;       // the same, on the last
  ops::Norm final_norm;

 private:
  friend class BaseLoader;

  struct Gather {
    int64_t layer = -1;
    Group::Wait wait;
  };

  const ModelSetup& setup_;
  Group* group_;
  std::vector<LayerVectors> vectors_;
  std::vector<Tensor> shards_;       // one a layer, if sharded
  std::vector<FrozenLayer> layers_;  // if sharded, views of two buffers that are gathered into by turns
  std::array<Gather, 2> gathers_;
  int64_t bytes_ = 0;
};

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
