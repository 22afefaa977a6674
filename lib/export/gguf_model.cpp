#include "export/gguf_model.h"

#include <ATen/TensorOperators.h>

#include "base/error.h"
#include "export/gguf_family.h"
#include "export/gguf_tokenizer.h"

namespace finetune {
namespace {

void add_tensors(GgufFile& file, MergedWeights& weights, StoredType type) {
  const Architecture& model = weights.architecture();
  const auto add = [&](const std::string& name, const std::string& source, const std::vector<int64_t>& shape,
                       const std::string& module) {
    file.add(name, shape, type, [&weights, &model, source, module] {
      const Tensor values = weights.read(source);
      if (source.ends_with("norm.weight")) return values.to(at::kFloat) + model.norm_offset;
      return in_llama_cpp_order(values, module, model);
    });
  };
  const std::string embedding = model.embedding_path() + ".weight";
  const std::string family = gguf_architecture(model);
  if (family == "gemma2" && !weights.tied()) refuse_gguf(model, "untied head");
  add("token_embd.weight", embedding, {model.vocabulary, model.hidden}, "");
  add("output_norm.weight", model.weight_prefix() + "norm.weight", {model.hidden}, "");
  if (!weights.tied() || family == "olmo2") {  // which llama.cpp never ties
    add("output.weight", weights.tied() ? embedding : model.own_head_path() + ".weight",
        {model.vocabulary, model.hidden}, "");
  }
  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    for (const auto& [module, name] : gguf_layer_names(model)) {
      for (const char* kind : {".weight", ".bias"}) {
        const std::string source = model.weight_path(layer, module + kind);
        if (!weights.files().has(source)) continue;
        const std::optional<ModulePlace> place = weights.place_of(source);
        add(fmt::format("blk.{}.{}{}", layer, name, kind), source,
            place ? std::vector{place->out, place->in} : weights.files().tensor(source).sizes().vec(), module);
      }
    }
  }
}

}  // namespace

void write_gguf_model(const fs::path& path, MergedWeights& weights, const Prompter& prompter,
                      const PromptFormat& format, StoredType type) {
  constexpr std::array<uint32_t, 4> kFileTypes = {0, 1, 32, 7};  // by StoredType
  const Architecture& model = weights.architecture();
  GgufFile file;
  file.set("general.architecture", gguf_architecture(model));
  file.set<std::string>("general.type", "model");
  file.set("general.file_type", kFileTypes.at(static_cast<size_t>(type)));
  file.set<uint32_t>("general.quantization_version", 2);
  add_hyperparameters(file, model, prompter.recipe().config());
  add_tokenizer(file, prompter, format);
  file.set("general.name", gguf_model_name(model, prompter));
  add_tensors(file, weights, type);
  file.write(path);
}

Tensor read_gguf_rows(std::string_view file, const Architecture& model, const ChangedRows& rows) {
  if (!rows.place) {
    const bool embedding = rows.name == model.embedding_path() + ".weight";
    return read_gguf_matrix(file, embedding ? "token_embd.weight" : "output.weight").index_select(0, rows.indices);
  }
  const ModulePlace& place = *rows.place;
  const Tensor stored =
      read_gguf_matrix(file, fmt::format("blk.{}.{}.weight", place.layer, gguf_layer_names(model).at(place.name)));
  return stored.index_select(0, in_llama_cpp_order(rows.indices, place.name, model).argsort());
}

// Each module's scale goes into its B. An alpha of 0 then tells llama.cpp to scale no further.
void write_gguf_adapter(const fs::path& path, const Architecture& model, const AdapterValues& adapter,
                        StoredType type) {
  const AdapterStyle& style = adapter.layout->style();
  if (style.dora || style.changes_embeddings() || adapter.layout->has_head_lora()) {
    throw ConfigError(
        "--format: llama.cpp's adapters hold no DoRA, and no change to the embedding or the head. Pass --format gguf "
        "to merge them in.");
  }
  GgufFile file;
  file.set("general.architecture", gguf_architecture(model));
  file.set<std::string>("general.type", "adapter");
  file.set<std::string>("adapter.type", "lora");
  file.set("adapter.lora.alpha", 0.0F);
  for (const ModulePlace& place : model.places({0, model.depth()})) {
    const std::optional<ops::LoraModule> module = adapter.module(place);
    if (!module) continue;
    const std::string name = fmt::format("blk.{}.{}.weight.lora_", place.layer, gguf_layer_names(model).at(place.name));
    file.add(name + "a", module->a.sizes().vec(), type, [a = module->a] { return a; });
    file.add(name + "b", module->b.sizes().vec(), type,
             [&model, lora = *module, place] { return in_llama_cpp_order(lora.b * lora.scale, place.name, model); });
  }
  file.write(path);
}

}  // namespace finetune
