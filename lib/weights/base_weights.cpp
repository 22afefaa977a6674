#include "weights/base_weights.h"

namespace finetune {
namespace {

constexpr int64_t kVocabularyMultiple = 64;  // keeps rows of logits aligned

ops::Norm take_norm(ops::Arena& arena, const Architecture& model, int64_t width, int64_t groups = 1) {
  return {arena.take({groups * width}, at::kFloat), width, model.norm_eps};
}

LayerVectors take_vectors(ops::Arena& arena, const ModelSetup& setup) {
  const Architecture& model = setup.architecture;
  LayerVectors vectors{take_norm(arena, model, model.hidden), take_norm(arena, model, model.hidden)};
  if (model.head_norms) vectors.heads = take_norm(arena, model, model.head_size, model.heads + model.kv_heads);
  if (model.branch_norms) {
    vectors.attention_branch = take_norm(arena, model, model.hidden);
    vectors.mlp_branch = take_norm(arena, model, model.hidden);
  }
  for (const Projection projection : kProjections) {
    const ProjectionShape& shape = model.projections[projection];
    if (shape.bias) vectors.biases[projection] = arena.take({shape.out}, setup.dtype);
  }
  return vectors;
}

}  // namespace

BaseWeights::BaseWeights(const ModelSetup& setup, bool untied, ops::Arena& arena, Group* group)
    : setup_(setup), group_(group) {
  const Architecture& model = setup.architecture;
  const auto take_table = [&] {
    return arena.take({ops::round_up(model.vocabulary, kVocabularyMultiple), model.hidden}, setup.dtype);
  };
  if (setup.embeds()) embedding = take_table();
  if (setup.has_head()) {
    head = model.tied_head && !untied && embedding.defined() ? embedding : take_table();
    final_norm = take_norm(arena, model, model.hidden);
  }
  int64_t largest = 0;
  for (int64_t layer = setup.layers.first; layer < setup.layers.end; ++layer) {
    vectors_.push_back(take_vectors(arena, setup));
    const int64_t size = FrozenLayer::size(setup, layer);
    const Tensor own = arena.take({size / setup.shards}, at::kByte);
    largest = std::max(largest, size);
    if (setup.shards == 1) {
      layers_.emplace_back(own, setup, layer);
    } else {
      shards_.push_back(own);
    }
  }
  bytes_ = arena.peak();
  if (shards_.empty()) return;
  const Tensor buffers = arena.take({2, largest}, at::kByte);
  for (int64_t layer = setup.layers.first; layer < setup.layers.end; ++layer) {
    const int64_t size = shards_[layer - setup.layers.first].numel() * setup.shards;
    layers_.emplace_back(buffers[layer % 2].narrow(0, 0, size), setup, layer);
  }
}

void BaseWeights::prefetch(int64_t index) {
  if (shards_.empty() || group_ == nullptr || index < setup_.layers.first || index >= setup_.layers.end) return;
  Gather& gather = gathers_[index % 2];
  if (gather.layer == index) return;
  if (gather.wait) gather.wait();
  const int64_t local = index - setup_.layers.first;
  gather = {index, group_->all_gather(layers_[local].bytes, shards_[local])};
}

const FrozenLayer& BaseWeights::layer(int64_t index) {
  prefetch(index);
  if (const Group::Wait wait = std::exchange(gathers_[index % 2].wait, {})) wait();
  return layers_[index - setup_.layers.first];
}

}  // namespace finetune
