#pragma once

#include <set>
#include <vector>

#include "ops/grouped_matmul.h"
#include "weights/layer_fetcher.h"
#include "weights/weight_reader.h"

namespace finetune {

using FrozenMatrices = std::vector<std::unique_ptr<FrozenMatrix>>;  // a projection's, in the order of its modules

// All of a layer's matrices, in one run of bytes that can be sharded and streamed without knowing what it holds.
struct FrozenLayer {
  static int64_t size(const ModelSetup& setup, int64_t layer);
  static int64_t mean_size(const ModelSetup& setup);  // over the whole model
  FrozenLayer(ops::Arena& arena, const ModelSetup& setup, int64_t layer);

  std::vector<FrozenMatrices> matrices;     // by site
  std::vector<ops::ExpertWeights> experts;  // by site: the same matrices, in the role of Experts
  std::vector<ops::RowRange> extents;  // of each matrix within the layer's bytes, in the order of Architecture::places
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
  // `group` is as for LayerFetcher. With `untied`, a tied head gets a matrix of its own.
  BaseWeights(const ModelSetup& setup, bool untied, const BaseArenas& arenas, Group* group);

  // Quantises tensor by tensor, so that the 16-bit model never sits whole in memory. The disk reads a layer ahead.
  void load(WeightReader& reader);
  // What load() allocates on the device for a while.
  static int64_t loading_bytes(const ModelSetup& setup);

  // As LayerFetcher's await and prefetch. Of the layers that are fetched, only the last two asked for stay valid.
  const FrozenLayer& layer(int64_t index);
  void prefetch(int64_t index, ops::Direction direction) { fetcher_.prefetch(index, direction); }

  const LayerVectors& vectors(int64_t index) const { return vectors_[index - setup_.layers.first]; }
  std::span<const int64_t> layer_sizes() const { return fetcher_.layer_sizes(); }

  Tensor embedding;  // [vocabulary, padded with zero rows; hidden], on the first stage
  Tensor head;       // the same shape, on the last stage
  ops::Norm final_norm;
  Tensor layer_input_projection;  // these two are on the first stage: see model/layer_inputs.h
  ops::Norm layer_input_norm;

 private:
  // Both add the names of the layer's tensors to `known`.
  void load_vectors(WeightReader& reader, int64_t layer, std::set<std::string>& known) const;
  void load_matrices(WeightReader& reader, int64_t layer, std::set<std::string>& known);

  const ModelSetup& setup_;
  LayerFetcher fetcher_;
  std::vector<LayerVectors> vectors_;
  std::vector<FrozenLayer> layers_;  // views of the fetcher's bytes
};

}  // namespace finetune
