#include "weights/base_loader.h"

#include <ATen/TensorOperators.h>

#include "base/error.h"
#include "base/progress.h"
#include "weights/bnb_format.h"

namespace finetune {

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

void BaseLoader::load_table(const std::string& module, const Tensor& table) {
  reader_.read(module, table.narrow(0, 0, model_.vocabulary));
  table.slice(0, model_.vocabulary).zero_();
}

// The file's `width` values are repeated to fill `weight`.
void BaseLoader::load_norm(const std::string& name, const Tensor& weight, int64_t width) {
  const Tensor values = read(name + ".weight", {width}).to(setup_.dtype).to(at::kFloat) + model_.norm_offset;
  weight.copy_(values.repeat({weight.numel() / width}), /*non_blocking=*/true);
}

void BaseLoader::load_vectors(int64_t layer) {
  const LayerVectors& vectors = weights_.vectors(layer);
  const auto load = [&](const char* name, const ops::Norm& norm) {
    load_norm(model_.weight_path(layer, name), norm.weight, norm.width);
  };
  load("input_layernorm", vectors.input);
  load("post_attention_layernorm", model_.branch_norms ? vectors.attention_branch : vectors.middle);
  if (model_.branch_norms) {
    load("pre_feedforward_layernorm", vectors.middle);
    load("post_feedforward_layernorm", vectors.mlp_branch);
  }
  if (model_.head_norms) {
    const int64_t queries = model_.heads * model_.head_size;
    load("self_attn.q_norm", {vectors.heads.weight.slice(0, 0, queries), model_.head_size});
    load("self_attn.k_norm", {vectors.heads.weight.slice(0, queries), model_.head_size});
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
  if (setup_.embeds()) load_table(model_.embedding_path(), weights_.embedding);
  if (setup_.has_head()) {
    if (!weights_.head.is_same(weights_.embedding)) load_table(model_.head_path(), weights_.head);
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
