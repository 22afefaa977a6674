#include "model/base_weights.h"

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

BaseWeights::BaseWeights(const ModelSetup& setup, ops::Arena& arena, Group* group)
    : setup_(setup), group_(group), bytes_(-arena.peak()) {
  const Architecture& model = setup.architecture;
  const auto take_table = [&] {
    return arena.take({ops::round_up(model.vocabulary, kVocabularyMultiple), model.hidden}, setup.dtype);
  };
  if (setup.embeds()) embedding = take_table();
  if (setup.has_head()) {
    head = model.tied_head && embedding.defined() ? embedding : take_table();
    final_norm = take_norm(arena, model, model.hidden);
  }
  const int64_t layer_size = FrozenLayer::size(setup);
  const auto add_layer = [&] { layers_.emplace_back(arena.take({layer_size}, at::kByte), setup); };
  for (int64_t layer = 0; layer < setup.layers.size(); ++layer) {
    vectors_.push_back(take_vectors(arena, setup));
    if (setup.shards == 1) {
      add_layer();
    } else {
      shards_.push_back(arena.take({layer_size / setup.shards}, at::kByte));
    }
  }
  bytes_ += arena.peak();
  while (!shards_.empty() && layers_.size() < gathers_.size()) add_layer();
}

void BaseWeights::prefetch(int64_t index) {
  if (shards_.empty() || group_ == nullptr || index < setup_.layers.first || index >= setup_.layers.end) return;
  Gather& gather = gathers_[index % 2];
  if (gather.layer == index) return;
  if (gather.wait) gather.wait();
  gather = {index, group_->all_gather(layers_[index % 2].bytes, shards_[index - setup_.layers.first])};
}

const FrozenLayer& BaseWeights::layer(int64_t index) {
  if (shards_.empty()) return layers_[index - setup_.layers.first];
  prefetch(index);
  if (const Group::Wait wait = std::exchange(gathers_[index % 2].wait, {})) wait();
  return layers_[index % 2];
}

}  // namespace finetune
