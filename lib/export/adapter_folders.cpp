#include "export/adapter_folders.h"

#include <ATen/TensorOperators.h>

#include "base/strings.h"

// vLLM's names follow version 0.36's lora/lora_model.py, lora/model_manager.py and model_executor/models.
namespace finetune {
namespace {

// Each marker's value is the version of its format.
constexpr const char* kVllmMarker = "finetune_vllm_adapter";
constexpr const char* kTextMarker = "finetune_text_adapter";

void check_for_vllm(const Architecture& model, const AdapterValues& adapter) {
  const AdapterStyle& style = adapter.layout->style();
  if (style.dora || style.changes_embeddings() || adapter.layout->has_head_lora() ||
      style.scalar == ScalarUse::Reward) {
    throw ConfigError(
        "--format: vllm-adapter holds no DoRA, and no change to the embedding or the head. Pass --format merged.");
  }
  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    std::set<bool> adapted;
    for (const Projection& projection : model.layer(layer).projections) {
      if (projection.role == ModuleRole::Experts)
        adapted.insert(adapter.layout->group(layer, projection.site, adapter.flat).lora_ranks() > 0);
    }
    if (adapted.size() < 2) continue;
    throw ConfigError(
        "--format: vLLM needs adapters on both of the experts' projections, and this run has one. Pass --format "
        "merged.");
  }
}

// Within the layer. vLLM calls a router `gate`, unless it takes the family's adapters as PEFT stores them.
std::string name_in_vllm(const Architecture& model, const ModulePlace& place) {
  if (place.role != ModuleRole::Router || model.naming.vllm_takes_stacks) return place.name;
  return split(place.name, '.').front() + ".gate";
}

}  // namespace

// Each module's scale is folded into its B, and lora_alpha equals r, so no version of vLLM scales any further.
void write_vllm_adapter(const fs::path& folder, const Architecture& model, const PeftAdapter& adapter,
                        const Tensor& flat, at::ScalarType dtype) {
  const AdapterValues values{&adapter.layout, flat};
  check_for_vllm(model, values);
  NamedTensors tensors;
  std::set<std::string> names;
  int64_t most_rank = 0;
  for (const ModulePlace& place : model.places()) {
    const std::optional<ops::LoraModule> module = values.module(place);
    if (!module) continue;
    most_rank = std::max(most_rank, module->lora_rank());
    const bool stacked = place.expert >= 0 && model.naming.vllm_takes_stacks;
    const std::string path = model.module_path(place.layer, name_in_vllm(model, place));
    names.insert(stacked ? "experts" : split(path, '.').back());
    if (stacked) continue;
    tensors[peft_key(path, "lora_A.weight")] = module->a.to(dtype);
    tensors[peft_key(path, "lora_B.weight")] = (module->b * module->scale).to(dtype);
  }
  for (const AdapterTensor& tensor : adapter.layout.tensors()) {
    if (!tensor.is_of_experts() || !model.naming.vllm_takes_stacks) continue;
    tensors[tensor.key] = (tensor.for_peft(flat) * (tensor.scale != 0 ? tensor.scale : 1)).to(dtype);
  }
  make_directories(folder);
  write_json(folder / kAdapterConfigFile,
             OrderedJson{{"peft_type", "LORA"},
                         {"task_type", "CAUSAL_LM"},
                         {"base_model_name_or_path", adapter.config.value("base_model_name_or_path", OrderedJson())},
                         {"r", most_rank},
                         {"lora_alpha", most_rank},
                         {"target_modules", names},
                         {"bias", "none"}});
  write_safetensors(folder / kAdapterWeightsFile, tensors, {{"format", "pt"}, {kVllmMarker, "1"}});
}

void write_text_adapter(const fs::path& folder, const PeftAdapter& adapter, at::ScalarType dtype) {
  const auto renamed = [&](std::string text) {
    replace_all(text, adapter.layout.module_prefix(), kPlainPrefix);
    return text;
  };
  const SafetensorsFile file(adapter.weights.value());
  NamedTensors tensors;
  for (const auto& [key, tensor] : file.tensors()) {
    if (!adapter.carried.contains(key)) tensors[renamed(key)] = tensor.to(dtype);
  }
  make_directories(folder);
  write_json(folder / kAdapterConfigFile, OrderedJson::parse(renamed(adapter.config.dump())));
  write_safetensors(folder / kAdapterWeightsFile, tensors, {{"format", "pt"}, {kTextMarker, "1"}});
}

bool is_exported_adapter(const fs::path& folder) {
  const auto is_own = [](const fs::path& file) {
    return file.filename() == kAdapterConfigFile || file.filename() == kAdapterWeightsFile;
  };
  if (!std::ranges::all_of(fs::directory_iterator(folder), is_own) || !fs::exists(folder / kAdapterWeightsFile))
    return false;
  const Metadata metadata = SafetensorsFile(folder / kAdapterWeightsFile).metadata();
  return metadata.contains(kVllmMarker) || metadata.contains(kTextMarker);
}

}  // namespace finetune
