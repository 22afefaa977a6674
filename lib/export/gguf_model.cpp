#include "export/gguf_model.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include "export/gguf_parts.h"

namespace finetune {
namespace {

// In a layer of the delta rule, Transformers has a key head's value heads together, and llama.cpp has head m of key
// head c at m * key_heads + c. The value heads end dimension `dim`, with one entry each or a whole head's.
Tensor with_value_heads_apart(const Tensor& values, int64_t dim, const LayerSpec& layer) {
  const auto* rule = std::get_if<DeltaRuleSpec>(&layer.blocks[0].kind);
  if (rule == nullptr || rule->grouped) return values;
  const int64_t size = values.size(dim) == rule->value_heads ? 1 : rule->value_size;
  const Tensor order = at::arange(values.size(dim));
  const Tensor heads = order.slice(0, -rule->value_heads * size);
  heads.copy_(heads.clone().view({rule->key_heads, -1, size}).transpose(0, 1).flatten());
  return values.index_select(dim, order);
}

// Puts the rows of a module's weight, bias or LoRA B in llama.cpp's order. Its RoPE may pair neighbouring channels.
Tensor in_llama_cpp_order(const Tensor& rows, const ModulePlace& place, const Architecture& model) {
  if (place.rotated && model.gguf.interleaved_rope)
    return rows.unflatten(0, {-1, 2, model.head_size / 2}).transpose(1, 2).reshape(rows.sizes());
  return place.site == 0 ? with_value_heads_apart(rows, 0, model.layer(place.layer)) : rows;
}

// The same for the columns of a weight or a LoRA A.
Tensor with_llama_cpp_columns(const Tensor& matrix, const ModulePlace& place, const Architecture& model) {
  return place.site == 1 ? with_value_heads_apart(matrix, 1, model.layer(place.layer)) : matrix;
}

std::string gguf_name_of(const ModulePlace& place) { return fmt::format("blk.{}.{}", place.layer, place.gguf_name); }

// Calls body(places) for each of the layer's linear modules in llama.cpp, where one tensor has a module of all experts.
template <typename Body>
void for_gguf_modules(const Architecture& model, int64_t layer, const Body& body) {
  std::map<std::string, std::vector<ModulePlace>> modules;
  for (const ModulePlace& place : model.places({layer, layer + 1})) modules[place.gguf_name].push_back(place);
  for (const auto& [name, places] : modules) body(places);
}

// Adds a tensor with the values of each place, which have that shape. The experts' values are stacked.
void add_module(GgufFile& file, const std::string& suffix, const std::vector<ModulePlace>& places,
                std::vector<int64_t> shape, StoredType type, const std::function<Tensor(const ModulePlace&)>& values) {
  const std::string name = gguf_name_of(places[0]) + suffix;
  if (places[0].expert < 0) return file.add(name, shape, type, [=] { return values(places[0]); });
  shape.insert(shape.begin(), std::ssize(places));
  file.add(name, shape, type, [=] {
    Tensor stack = at::empty(shape);
    for (const ModulePlace& place : places) stack[place.expert].copy_(values(place));
    return stack;
  });
}

// llama.cpp takes routers and biases only in float32.
void add_linear_modules(GgufFile& file, MergedWeights& weights, int64_t layer, StoredType type) {
  const Architecture& model = weights.architecture();
  for_gguf_modules(model, layer, [&](const std::vector<ModulePlace>& places) {
    const ModulePlace& first = places[0];
    add_module(file, ".weight", places, {first.out, first.in}, first.is_quantisable() ? type : StoredType::Float32,
               [&](const ModulePlace& place) {
                 return in_llama_cpp_order(with_llama_cpp_columns(weights.read(place), place, model), place, model);
               });
    if (!model.projection_of(first).bias) return;
    add_module(file, ".bias", places, {first.out}, StoredType::Float32, [&](const ModulePlace& place) {
      return in_llama_cpp_order(weights.files().floats(model, place, WeightFiles::Part::Bias), place, model);
    });
  });
}

void add_norm(GgufFile& file, MergedWeights& weights, const std::string& name, const std::string& source, int64_t width,
              bool has_offset = true) {
  const double offset = has_offset ? weights.architecture().norm_offset : 0;
  file.add(name, {width}, StoredType::Float32, [=, &weights] { return weights.read(source).to(at::kFloat) + offset; });
}

// A block's norms and vectors. llama.cpp takes a convolution's taps as [channels, taps], and -exp(A_log) for A_log.
void add_small_tensors(GgufFile& file, MergedWeights& weights, int64_t layer, const BlockSpec& block) {
  const Architecture& model = weights.architecture();
  const std::string prefix = fmt::format("blk.{}.", layer);
  for (const NormSpec& norm : block.norms) {
    for (const Module& module : norm.modules) {
      if (module.name.empty()) continue;
      add_norm(file, weights, prefix + module.gguf_name + norm.suffix,
               model.weight_path(layer, module.name + norm.suffix), norm.width, norm.has_offset);
    }
  }
  for (const Module& vector : block.vectors) {
    const auto shape = vector.shape.empty() ? std::vector{vector.out} : std::vector{vector.shape[0], model.taps};
    file.add(prefix + vector.gguf_name, shape, StoredType::Float32, [=, &weights, &model, &block] {
      Tensor values = weights.read(model.weight_path(layer, vector.name)).to(at::kFloat).reshape(shape);
      if (!std::holds_alternative<DeltaRuleSpec>(block.kind)) return values;
      return with_value_heads_apart(vector.name.ends_with("A_log") ? -values.exp() : values, 0, model.layer(layer));
    });
  }
}

void add_tensors(GgufFile& file, MergedWeights& weights, StoredType type) {
  const Architecture& model = weights.architecture();
  const auto add = [&](const std::string& name, const std::string& module, int64_t rows, int64_t columns) {
    file.add(name + ".weight", {rows, columns}, type,
             [=, &weights] { return weights.read(module + ".weight").narrow(0, 0, rows); });
  };
  if (model.gguf.head == GgufSpec::Head::Tied && !weights.tied()) refuse_gguf(model, "untied head");
  add("token_embd", model.embedding_path(), model.vocabulary, model.hidden);
  add_norm(file, weights, model.gguf.final_norm + ".weight", model.final_norm_path() + ".weight", model.hidden);
  if (!weights.tied() || model.gguf.head == GgufSpec::Head::Separate)
    add("output", weights.tied() ? model.embedding_path() : model.naming.head, model.vocabulary, model.hidden);
  if (const int64_t size = model.layer_input_size; size > 0) {
    add("per_layer_token_embd", model.layer_input_table_path(), model.vocabulary, model.depth() * size);
    add("per_layer_model_proj", model.layer_input_projection_path(), model.depth() * size, model.hidden);
    add_norm(file, weights, "per_layer_proj_norm.weight", model.layer_input_norm_path() + ".weight", size);
  }
  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    for (const BlockSpec& block : model.layer(layer).blocks) add_small_tensors(file, weights, layer, block);
    add_linear_modules(file, weights, layer, type);
  }
}

}  // namespace

void write_gguf_model(const fs::path& path, MergedWeights& weights, const Prompter& prompter,
                      const PromptFormat& format, StoredType type) {
  const Architecture& model = weights.architecture();
  GgufFile file;
  file.set("general.architecture", model.gguf.name);
  file.set<std::string>("general.type", "model");
  file.set("general.file_type", traits_of(type).file_type);
  file.set<uint32_t>("general.quantization_version", 2);
  add_hyperparameters(file, model, prompter.recipe().config());
  add_tokenizer(file, model, prompter, format);
  add_tensors(file, weights, type);
  file.write(path);
}

Tensor read_gguf_rows(std::string_view file, const Architecture& model, const ChangedRows& rows) {
  if (!rows.place) {
    const bool embedding = rows.name == model.embedding_path() + ".weight";
    return read_gguf_matrix(file, embedding ? "token_embd.weight" : "output.weight").index_select(0, rows.indices);
  }
  const ModulePlace& place = *rows.place;
  const Tensor stored = read_gguf_matrix(file, gguf_name_of(place) + ".weight", place.expert);
  const Tensor columns = with_llama_cpp_columns(at::arange(place.in).unsqueeze(0), place, model)[0];
  return stored.index_select(0, in_llama_cpp_order(rows.indices, place, model).argsort())
      .index_select(1, columns.argsort());
}

// Each module's scale is folded into its B. An alpha of 0 then tells llama.cpp to scale no further.
void write_gguf_adapter(const fs::path& path, const Architecture& model, const AdapterValues& adapter,
                        StoredType type) {
  const AdapterStyle& style = adapter.layout->style();
  if (style.dora || style.changes_embeddings() || adapter.layout->has_head_lora()) {
    throw ConfigError(
        "--format: llama.cpp's adapters hold no DoRA, and no change to the embedding or the head. Pass --format gguf "
        "to merge them in.");
  }
  GgufFile file;
  file.set("general.architecture", model.gguf.name);
  file.set<std::string>("general.type", "adapter");
  file.set<std::string>("adapter.type", "lora");
  file.set("adapter.lora.alpha", 0.0F);
  const auto a_of = [&](const ModulePlace& place) {
    return with_llama_cpp_columns(adapter.module(place).value().a, place, model);
  };
  const auto b_of = [&](const ModulePlace& place) {
    const ops::LoraModule module = adapter.module(place).value();
    return in_llama_cpp_order(module.b * module.scale, place, model);
  };
  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    for_gguf_modules(model, layer, [&](const std::vector<ModulePlace>& places) {
      const std::optional<ops::LoraModule> module = adapter.module(places[0]);
      if (!module) return;
      add_module(file, ".weight.lora_a", places, module->a.sizes().vec(), type, a_of);
      add_module(file, ".weight.lora_b", places, module->b.sizes().vec(), type, b_of);
    });
  }
  file.write(path);
}

}  // namespace finetune
