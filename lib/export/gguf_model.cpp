#include "export/gguf_model.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "export/gguf_parts.h"
#include "gguf/model_config.h"

namespace finetune {
namespace {

// What one module, or one expert's, puts into a GGUF tensor.
struct Share {
  ModulePlace place;
  Counterpart counterpart;
  GgufRows rows;
};

using Shares = std::map<std::string, std::vector<Share>>;  // by tensor

void add_shares(Shares& shares, const ModulePlace& place, const Counterpart& counterpart) {
  for (const GgufRows& rows : counterpart.pieces) shares[rows.tensor].push_back({place, counterpart, rows});
}

Tensor as_llama_cpp_has(const Tensor& values, const Counterpart& counterpart) {
  const GgufRows& rows = counterpart.pieces.front();
  Tensor result = in_gguf_order(in_gguf_order(values, 0, rows.order), 1, counterpart.columns);
  if (counterpart.offset != 0) result = result.to(at::kFloat) + counterpart.offset;
  if (counterpart.exponential) result = -result.to(at::kFloat).exp();
  return counterpart.shape.size() > 2 ? result.flatten(1) : result;
}

// llama.cpp takes routers and biases only in float32.
void add_linear_modules(GgufFile& file, MergedWeights& weights, int64_t layer, StoredType type) {
  const Architecture& model = weights.architecture();
  Shares tensors;
  for (const ModulePlace& place : model.places({layer, layer + 1})) {
    add_shares(tensors, place, weight_counterpart(model, place));
    if (model.projection_of(place).bias) add_shares(tensors, place, bias_counterpart(model, place));
  }
  for (const auto& [name, all] : tensors) {
    const bool is_weight = all[0].counterpart.quantisable;
    const auto values = [is_weight, &weights, &model](const Share& share) {
      return as_llama_cpp_has(
          is_weight ? weights.read(share.place) : weights.files().floats(model, share.place, WeightFiles::Part::Bias),
          share.counterpart);
    };
    const std::vector<int64_t> shape = all[0].counterpart.stored_shape(all[0].rows);
    file.add(name, shape, is_weight && all[0].place.is_quantisable() ? type : StoredType::Float32,
             [shape, values, shares = all] {
               if (shares[0].place.expert < 0) return values(shares[0]);
               Tensor stack = at::empty(shape);
               for (const Share& share : shares) stack[share.place.expert].copy_(values(share));
               return stack;
             });
  }
}

void add_tensors(GgufFile& file, MergedWeights& weights, StoredType type) {
  const Architecture& model = weights.architecture();
  const auto add = [&](const Counterpart& counterpart) {
    const GgufRows& rows = counterpart.pieces.front();
    file.add(rows.tensor, counterpart.stored_shape(rows), counterpart.quantisable ? type : StoredType::Float32,
             [=, &weights] {
               return as_llama_cpp_has(weights.read(counterpart.name).narrow(0, 0, rows.count), counterpart);
             });
  };
  if (model.gguf.head == GgufSpec::Head::Tied && !weights.tied()) refuse_gguf(model, "untied head");
  std::optional<std::string> head;
  if (!weights.tied() || model.gguf.head == GgufSpec::Head::Separate)
    head = weights.tied() ? model.embedding_path() : model.naming.head;
  std::ranges::for_each(counterparts_outside_layers(model, head), add);
  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    std::ranges::for_each(small_counterparts(model, layer), add);
    add_linear_modules(file, weights, layer, type);
  }
}

// Where a tensor joins several modules, their As lie one below another, and their Bs on a diagonal.
void add_factors(GgufFile& file, const std::string& name, const std::vector<Share>& shares,
                 const AdapterValues& adapter, StoredType type) {
  std::map<int64_t, int64_t> first_rank;  // by a module's first row
  int64_t ranks = 0;
  for (const Share& share : shares) {
    if (first_rank.try_emplace(share.rows.first, ranks).second) ranks += adapter.module(share.place).value().a.size(0);
  }
  const auto add = [&](const char* suffix, std::vector<int64_t> shape, const auto& fill) {
    if (const int64_t experts = shares[0].counterpart.experts; experts > 0) shape.insert(shape.begin(), experts);
    file.add(name + suffix, shape, type, [=, &adapter] {
      Tensor all = at::zeros(shape);
      for (const Share& share : shares) {
        fill(share.place.expert < 0 ? all : all[share.place.expert], share, adapter.module(share.place).value(),
             first_rank.at(share.rows.first));
      }
      return all;
    });
  };
  add(".lora_a", {ranks, shares[0].place.in},
      [](const Tensor& a, const Share& share, const ops::LoraModule& module, int64_t first) {
        a.narrow(0, first, module.a.size(0)).copy_(in_gguf_order(module.a, 1, share.counterpart.columns));
      });
  add(".lora_b", {shares[0].rows.all, ranks},
      [](const Tensor& b, const Share& share, const ops::LoraModule& module, int64_t first) {
        const Tensor own = b.narrow(0, share.rows.first, share.rows.count).narrow(1, first, module.b.size(1));
        own.copy_(in_gguf_order(module.b * module.scale, 0, share.rows.order));
      });
}

// The file's own, which differs from the derived model's if the file is a multimodal model's decoder.
std::string architecture_of(const GgufWeights& base) {
  const Json keys = read_gguf(base.files().parts()).keys;
  return family_of_gguf(base.model().header, keys.at("general.architecture")).second.gguf.name;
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

Tensor read_gguf_rows(const GgufMapping& file, const GgufTensors& tensors, const Architecture& model,
                      const ChangedRows& rows) {
  const bool of_head = rows.name != model.embedding_path() + ".weight";
  const Counterpart counterpart =
      rows.place ? weight_counterpart(model, *rows.place) : embedding_counterpart(model, rows.name, of_head);
  const std::string& name = counterpart.pieces.front().tensor;
  if (!tensors.contains(name)) throw MachineError("llama-quantize did not write {}.", name);
  return file.values(tensors, counterpart).index_select(0, rows.indices).to(at::kFloat);
}

// Each module's scale is folded into its B. An alpha of 0 then tells llama.cpp to scale no further.
void write_gguf_adapter(const fs::path& path, const Architecture& model, const AdapterValues& adapter, StoredType type,
                        const GgufWeights* base) {
  const AdapterStyle& style = adapter.layout->style();
  if (style.dora || style.changes_embeddings() || adapter.layout->has_head_lora()) {
    throw ConfigError(
        "--format: llama.cpp's adapters hold no DoRA, and no change to the embedding or the head. Pass --format gguf "
        "to merge them in.");
  }
  GgufFile file;
  file.set("general.architecture", base != nullptr ? architecture_of(*base) : model.gguf.name);
  file.set<std::string>("general.type", "adapter");
  file.set<std::string>("adapter.type", "lora");
  file.set("adapter.lora.alpha", 0.0F);
  Shares tensors;
  const GgufTensors* stored = base != nullptr ? &base->model().header.tensors : nullptr;
  for (const ModulePlace& place : model.places()) {
    if (adapter.module(place)) add_shares(tensors, place, weight_counterpart(model, place, stored));
  }
  for (const auto& [name, shares] : tensors) add_factors(file, name, shares, adapter, type);
  file.write(path);
}

}  // namespace finetune
