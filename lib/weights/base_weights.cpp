#include "weights/base_weights.h"

#include <ATen/TensorOperators.h>

#include <numbers>

#include "base/log.h"

namespace finetune {
namespace {

constexpr int64_t kVocabularyMultiple = 64;  // keeps rows of logits aligned

LayerVectors take_vectors(ops::Arena& arena, const ModelSetup& setup, int64_t layer) {
  const Architecture& model = setup.architecture;
  LayerVectors vectors;
  for (const BlockSpec& block : model.layer(layer).blocks) {
    std::vector<ops::Norm>& norms = vectors.norms.emplace_back();
    for (const NormSpec& norm : block.norms) {
      norms.emplace_back();
      if (norm.channels() > 0)
        norms.back() = {arena.take({norm.channels()}, at::kFloat), norm.width,
                        norm.eps > 0 ? norm.eps : model.norm_eps};
    }
    std::vector<Tensor>& others = vectors.others.emplace_back();
    for (const Module& other : block.vectors)
      others.push_back(other.shape.empty() ? arena.take({other.out}, at::kFloat)
                                           : arena.take({other.shape[2], other.shape[0]}, at::kFloat));
  }
  for (const Projection& projection : model.layer(layer).projections) {
    Tensor& bias = vectors.biases.emplace_back();
    if (!projection.bias) continue;
    bias = projection.role == ModuleRole::Experts ? arena.take({projection.stack.experts, projection.out}, at::kFloat)
                                                  : arena.take({projection.out}, setup.dtype);
  }
  return vectors;
}

std::vector<int64_t> sizes_of_layers(const ModelSetup& setup) {
  std::vector<int64_t> sizes;
  for (int64_t layer = setup.layers.first; layer < setup.layers.end; ++layer)
    sizes.push_back(FrozenLayer::size(setup, layer));
  return sizes;
}

// The stored values are repeated to fill `weight`.
void load_norm(const Tensor& stored, const NormSpec& norm, const ModelSetup& setup, const Tensor& weight) {
  const Tensor values = stored.to(setup.dtype).to(at::kFloat) + (norm.has_offset ? setup.architecture.norm_offset : 0);
  weight.copy_((values * norm.factor).repeat({weight.numel() / stored.numel()}), /*non_blocking=*/true);
}

// A tensor that no block reads means that config.json describes another model.
void refuse_unknown_tensors(const WeightFiles& files, const ModelSetup& setup, const std::set<std::string>& known) {
  const std::string layers = setup.architecture.naming.weight_prefix + "layers.";
  for (const std::string& name : weight_names(files, setup.architecture)) {
    if (!name.starts_with(layers) || known.contains(name)) continue;
    const int64_t layer = std::strtoll(name.c_str() + layers.size(), nullptr, 10);
    if (layer < setup.architecture.depth() && !setup.layers.contains(layer)) continue;
    throw InputError(
        "{}: the weights hold tensor {}, for which config.json has no place. Check that all files come "
        "from one model.",
        files.folder().string(), name);
  }
}

}  // namespace

int64_t FrozenLayer::size(const ModelSetup& setup, int64_t layer) {
  ops::Arena measure;
  const FrozenLayer measured(measure, setup, layer);
  return ops::round_up(measure.peak(), ops::Arena::kAlignment * setup.shards);
}

int64_t FrozenLayer::mean_size(const ModelSetup& setup) {
  int64_t total = 0;
  for (int64_t layer = 0; layer < setup.architecture.depth(); ++layer) total += size(setup, layer);
  return total / std::max<int64_t>(setup.architecture.depth(), 1);
}

FrozenLayer::FrozenLayer(ops::Arena& arena, const ModelSetup& setup, int64_t layer)
    : matrices(setup.architecture.layer(layer).projections.size()) {
  for (const Projection& projection : setup.architecture.layer(layer).projections)
    experts.push_back({{}, projection.stack.experts, projection.out, projection.in});
  for (const ModulePlace& place : setup.architecture.places({layer, layer + 1})) {
    const int64_t first = arena.peak();
    matrices[place.site].push_back(take_matrix(arena, setup.matrix_of(place)));
    if (place.expert >= 0) experts[place.site].parts.push_back(matrices[place.site].back()->held());
    extents.push_back({first, arena.peak() - first});
  }
}

BaseWeights::BaseWeights(const ModelSetup& setup, bool untied, const BaseArenas& arenas, Group* group)
    : setup_(setup), fetcher_(setup, sizes_of_layers(setup), arenas, group) {
  ops::Arena& arena = arenas.device;
  const Architecture& model = setup.architecture;
  const auto take_embedding = [&] {
    return arena.take({ops::round_up(model.vocabulary, kVocabularyMultiple), model.hidden},
                      setup.embedding_dtype.value_or(setup.dtype));
  };
  if (setup.embeds()) embedding = take_embedding();
  if (const int64_t width = model.depth() * model.layer_input_size; width > 0 && setup.embeds()) {
    layer_input_projection = arena.take({width, model.hidden}, setup.dtype);
    layer_input_norm = {arena.take({width}, at::kFloat), model.layer_input_size, model.norm_eps};
  }
  if (setup.has_head()) {
    head = model.tied_head && !untied && embedding.defined() ? embedding : take_embedding();
    final_norm = {arena.take({model.hidden}, at::kFloat), model.hidden, model.norm_eps};
  }
  for (int64_t layer = setup.layers.first; layer < setup.layers.end; ++layer) {
    vectors_.push_back(take_vectors(arena, setup, layer));
    ops::Arena within(fetcher_.bytes(layer));
    layers_.emplace_back(within, setup, layer);
  }
}

const FrozenLayer& BaseWeights::layer(int64_t index) {
  fetcher_.await(index);
  return layers_[index - setup_.layers.first];
}

int64_t BaseWeights::loading_bytes(const ModelSetup& setup) {
  int64_t largest = 0;
  for (const Projection& projection : setup.architecture.projections()) {
    for (const Module& module : projection.modules) largest = std::max(largest, module.out * projection.in);
  }
  return largest * 5;  // the weight in float32 at most, and its scales
}

void BaseWeights::load(WeightReader& reader) {
  const Architecture& model = setup_.architecture;
  ProgressBar progress("loading", setup_.layers.size());
  if (setup_.embeds()) reader.read_embedding(model.embedding_path(), embedding);
  if (layer_input_projection.defined()) {
    reader.read(model.layer_input_projection_path(), layer_input_projection);
    load_norm(reader.files().floats(model.layer_input_norm_path() + ".weight", {model.layer_input_size}),
              {.factor = 1 / std::numbers::sqrt2}, setup_, layer_input_norm.weight);
  }
  if (setup_.has_head()) {
    if (!head.is_same(embedding)) reader.read_embedding(model.head_path(), head);
    load_norm(reader.files().floats(model.final_norm_path() + ".weight", {model.hidden}), {}, setup_,
              final_norm.weight);
  }
  std::set<std::string> known;
  for (int64_t layer = setup_.layers.first; layer < setup_.layers.end; ++layer) {
    load_vectors(reader, layer, known);
    load_matrices(reader, layer, known);
    progress.update(layer + 1 - setup_.layers.first);
  }
  refuse_unknown_tensors(reader.files(), setup_, known);
}

void BaseWeights::load_vectors(WeightReader& reader, int64_t layer, std::set<std::string>& known) const {
  const LayerSpec& spec = setup_.architecture.layer(layer);
  const auto read = [&](const std::string& name, at::IntArrayRef shape) {
    return reader.files().floats(*known.insert(setup_.architecture.weight_path(layer, name)).first, shape);
  };
  for (size_t block = 0; block < spec.blocks.size(); ++block) {
    for (size_t i = 0; const NormSpec& norm : spec.blocks[block].norms) {
      const Tensor& weight = vectors(layer).norms[block][i++].weight;
      for (const Module& module : norm.modules) {
        const Tensor own = weight.narrow(0, module.first_out, module.out);
        if (module.name.empty()) own.fill_(norm.factor);
        if (!module.name.empty()) load_norm(read(module.name + norm.suffix, {norm.width}), norm, setup_, own);
      }
    }
    for (size_t i = 0; const Module& other : spec.blocks[block].vectors) {
      const Tensor stored = other.shape.empty() ? read(other.name, {other.out})
                                                : read(other.name, other.shape).flatten(1).t().contiguous();
      reader.transfer(stored, vectors(layer).others[block][i++]);
    }
    for (const std::string& module : spec.blocks[block].unused) {
      for (const char* suffix : {".weight", ".bias"})
        known.insert(setup_.architecture.weight_path(layer, module + suffix));
    }
  }
  for (const ModulePlace& place : setup_.architecture.places({layer, layer + 1})) {
    const Tensor& bias = vectors(layer).biases[place.site];
    if (!bias.defined()) continue;
    known.insert(reader.files().name_of(setup_.architecture, place, WeightFiles::Part::Bias));
    reader.transfer(reader.files().floats(setup_.architecture, place, WeightFiles::Part::Bias).contiguous(),
                    (place.expert < 0 ? bias : bias[place.expert]).narrow(0, place.first_out, place.out));
  }
}

// A shard is cut from a whole layer, in which only the matrices that overlap the shard are filled.
void BaseWeights::load_matrices(WeightReader& reader, int64_t layer, std::set<std::string>& known) {
  const Architecture& model = setup_.architecture;
  const WeightFiles& files = reader.files();
  const FrozenLayer& frozen = layers_[layer - setup_.layers.first];
  const ops::RowRange own = fetcher_.own_part(layer);
  for (size_t i = 0; const ModulePlace& place : model.places({layer, layer + 1})) {
    known.insert(files.name_of(model, place));
    const auto [first, count] = frozen.extents[i++];
    if (first >= own.first + own.count || first + count <= own.first) continue;
    const bool stacked = files.stacks(model, place);
    const std::string next =
        model.weight_path(layer + 1, stacked ? model.projection_of(place).stack.tensor : place.name + ".weight");
    if (layer + 1 < setup_.layers.end && files.has(next) && (!stacked || place.index == 0)) files.prefetch(next);
    reader.fill(place, *frozen.matrices[place.site][place.index]);
  }
  fetcher_.store(layer);
}

}  // namespace finetune
