#include "weights/base_weights.h"

#include <ATen/TensorOperators.h>

#include "base/error.h"
#include "base/progress.h"
#include "weights/bnb_format.h"

namespace finetune {
namespace {

constexpr int64_t kVocabularyMultiple = 64;  // keeps rows of logits aligned

ops::Norm take_norm(ops::Arena& arena, const Architecture& model, int64_t width, int64_t groups = 1) {
  return {arena.take({groups * width}, at::kFloat), width, model.norm_eps};
}

LayerVectors take_vectors(ops::Arena& arena, const ModelSetup& setup) {
  const Architecture& model = setup.architecture;
  LayerVectors vectors;
  if (model.input_norms) {
    vectors.input = take_norm(arena, model, model.hidden);
    vectors.middle = take_norm(arena, model, model.hidden);
  }
  if (model.qk_norms == QkNorms::ByHead) {
    vectors.qk = {take_norm(arena, model, model.head_size, model.heads + model.kv_heads)};
  } else if (model.qk_norms == QkNorms::Whole) {
    for (const int64_t heads : {model.heads, model.kv_heads})
      vectors.qk.push_back(take_norm(arena, model, heads * model.head_size));
  }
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
  const auto take_embedding = [&] {
    return arena.take({ops::round_up(model.vocabulary, kVocabularyMultiple), model.hidden},
                      setup.embedding_dtype.value_or(setup.dtype));
  };
  if (setup.embeds()) embedding = take_embedding();
  if (setup.has_head()) {
    head = model.tied_head && !untied && embedding.defined() ? embedding : take_embedding();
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

BaseLoader::BaseLoader(WeightReader& reader, BaseWeights& weights)
    : reader_(reader), files_(reader.files()), weights_(weights), setup_(weights.setup_), model_(setup_.architecture) {}

int64_t BaseLoader::workspace_bytes(const ModelSetup& setup) {
  int64_t largest = 0;
  for (const ModulePlace& place : setup.architecture.places({0, 1})) largest = std::max(largest, place.out * place.in);
  return largest * 5;  // the weight in float32 at most, and its scales
}

Tensor BaseLoader::read(const std::string& name, at::IntArrayRef shape) {
  read_.insert(name);
  return files_.floats(name, shape);
}

// The file's `width` values are repeated to fill `weight`.
void BaseLoader::load_norm(const std::string& name, const Tensor& weight, int64_t width) {
  const Tensor values = read(name + ".weight", {width}).to(setup_.dtype).to(at::kFloat) + model_.norm_offset;
  weight.copy_(values.repeat({weight.numel() / width}), /*non_blocking=*/true);
}

void BaseLoader::load_vectors(int64_t layer) {
  const LayerVectors& vectors = weights_.vectors(layer);
  const auto load = [&](const char* name, const ops::Norm& norm) {
    if (norm.weight.defined()) load_norm(model_.weight_path(layer, name), norm.weight, norm.width);
  };
  load("input_layernorm", vectors.input);
  load("post_attention_layernorm", model_.branch_norms ? vectors.attention_branch : vectors.middle);
  if (model_.branch_norms) {
    load("pre_feedforward_layernorm", vectors.middle);
    load("post_feedforward_layernorm", vectors.mlp_branch);
  }
  if (!vectors.qk.empty()) {
    const ops::Norm& q = vectors.qk.front();
    const ops::Norm& k = vectors.qk.back();
    load("self_attn.q_norm", {q.weight.slice(0, 0, model_.heads * model_.head_size), q.width});
    load("self_attn.k_norm", {k.weight.slice(0, -model_.kv_heads * model_.head_size), k.width});
  }
  for (const Projection projection : kProjections) {
    if (!vectors.biases[projection].defined()) continue;
    for (const Module& module : model_.projections[projection].modules) {
      reader_.transfer(read(model_.weight_path(layer, module.name + ".bias"), {module.out}),
                       vectors.biases[projection].narrow(0, module.first_out, module.out));
    }
  }
}

// A shard is cut from a whole layer in which only the matrices that it touches are filled.
void BaseLoader::load_matrices(int64_t layer) {
  const bool sharded = setup_.shards > 1;
  const int64_t local = layer - setup_.layers.first;
  const FrozenLayer& frozen = weights_.layers_[local];
  const int64_t share = frozen.bytes.numel() / setup_.shards;
  const ops::RowRange own{share * setup_.shard, share};
  for (const ModulePlace& place : model_.places({layer, layer + 1})) {
    read_.insert(model_.weight_path(place) + ".weight");
    const FrozenMatrix& matrix = frozen.matrices[place.projection][place.index];
    const auto [first, count] = matrix.bytes();
    if (first >= own.first + own.count || first + count <= own.first) continue;
    const std::string next = model_.weight_path(layer + 1, place.name) + ".weight";
    if (layer + 1 < setup_.layers.end && files_.has(next)) MappedFile::prefetch(bytes_of(files_.tensor(next)));
    reader_.fill(place, matrix);
  }
  if (sharded) weights_.shards_[local].copy_(own(frozen.bytes));
}

// A tensor that nothing reads means that config.json describes another model.
void BaseLoader::refuse_unread_tensors() const {
  const std::string layers = model_.weight_prefix() + "layers.";
  for (const std::string& name : files_.names()) {
    if (!name.starts_with(layers) || read_.contains(name) || name.ends_with("rotary_emb.inv_freq") ||
        bnb::is_side_tensor(name))
      continue;
    const int64_t layer = std::strtoll(name.c_str() + layers.size(), nullptr, 10);
    if (layer < model_.depth() && (layer < setup_.layers.first || layer >= setup_.layers.end)) continue;
    throw InputError(
        "{}: the weights hold tensor {}, for which config.json has no place. Check that all files come "
        "from one model.",
        files_.folder().string(), name);
  }
}

void BaseLoader::load() {
  ProgressBar progress("loading", setup_.layers.size());
  if (setup_.embeds()) reader_.read_embedding(model_.embedding_path(), weights_.embedding);
  if (setup_.has_head()) {
    if (!weights_.head.is_same(weights_.embedding)) reader_.read_embedding(model_.head_path(), weights_.head);
    load_norm(model_.weight_prefix() + "norm", weights_.final_norm.weight, model_.hidden);
  }
  for (int64_t layer = setup_.layers.first; layer < setup_.layers.end; ++layer) {
    load_vectors(layer);
    load_matrices(layer);
    progress.update(layer + 1 - setup_.layers.first);
  }
  refuse_unread_tensors();
}

}  // namespace finetune
