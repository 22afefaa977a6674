#pragma once

#include <array>
#include <set>
#include <vector>

#include "dist/group.h"
#include "ops/grouped_matmul.h"
#include "weights/weight_reader.h"

namespace finetune {

using FrozenMatrices = std::vector<std::unique_ptr<FrozenMatrix>>;  // a projection's, in the order of its modules

// All of a layer's matrices, in one run of bytes that can be sharded and gathered without knowing what it holds.
struct FrozenLayer {
  static int64_t size(const ModelSetup& setup, int64_t layer);
  static int64_t mean_size(const ModelSetup& setup);  // over the whole model
  FrozenLayer(ops::Arena& arena, const ModelSetup& setup, int64_t layer);

  Tensor bytes;
  std::vector<FrozenMatrices> matrices;     // by site
  std::vector<ops::ExpertWeights> experts;  // by site: the same matrices, in the role of Experts
  std::vector<ops::RowRange> extents;       // of each matrix within `bytes`, in the order of Architecture::places
};

// A layer's weights besides its matrices. Every rank that runs the layer holds these whole.
struct LayerVectors {
  std::vector<std::vector<ops::Norm>> norms;  // by block, then as in BlockSpec. An absent norm has no weight
  std::vector<std::vector<Tensor>>
      others;                  // by block, then as in BlockSpec::vectors: float32. Taps are [taps, channels]
  std::vector<Tensor> biases;  // by site; undefined without a bias. Experts have float32 [E, out]
};

// The part of the frozen base that one rank holds: a range of layers, or a shard of each.
class BaseWeights {
 public:
  // `group` gathers the shards, and may be null with one shard or in a dry run.
  // With `untied`, a tied head gets a matrix of its own.
  BaseWeights(const ModelSetup& setup, bool untied, ops::Arena& arena, Group* group);

  // Quantises tensor by tensor, so that the 16-bit model never sits whole in memory. The disk reads a layer ahead.
  void load(WeightReader& reader);
  // What load() allocates on the device for a while.
  static int64_t loading_bytes(const ModelSetup& setup);

  // Every rank must make the same calls to these two. With shards, only the last two layers asked for stay valid.
  const FrozenLayer& layer(int64_t index);
  void prefetch(int64_t index);

  const LayerVectors& vectors(int64_t index) const { return vectors_[index - setup_.layers.first]; }
  int64_t bytes() const { return bytes_; }

  Tensor embedding;  // [vocabulary, padded with zero rows; hidden], on the first stage
  Tensor head;       // the same shape, on the last stage
  ops::Norm final_norm;
  Tensor layer_input_projection;  // these two are on the first stage: see model/layer_inputs.h
  ops::Norm layer_input_norm;

 private:
  struct Gather {
    int64_t layer = -1;
    Group::Wait wait;
  };

  // Both add the names of the layer's tensors to `known`.
  void load_vectors(WeightReader& reader, int64_t layer, std::set<std::string>& known) const;
  void load_matrices(WeightReader& reader, int64_t layer, std::set<std::string>& known);

  const ModelSetup& setup_;
  Group* group_;
  std::vector<LayerVectors> vectors_;
  std::vector<Tensor> shards_;       // one for each layer, if sharded
  std::vector<FrozenLayer> layers_;  // if sharded, views of two buffers that the gathers fill in turn
  std::array<Gather, 2> gathers_;
  int64_t bytes_ = 0;
};

}  // namespace finetune
