#include "config/other_tools.h"

#include <algorithm>

namespace finetune {

std::optional<OtherTool> recognise_tool(const Node& root) {
  const auto has_any = [&](std::initializer_list<const char*> keys) {
    return std::ranges::any_of(keys, [&](const char* key) { return root.has(key); });
  };
  if (has_any({"input_features", "output_features", "prompt", "datasets.0.prompt", "datasets.0.input_features"}))
    return std::nullopt;
  if (has_any({"model_name_or_path", "finetuning_type", "cutoff_len", "lora_rank"})) return OtherTool::LlamaFactory;
  if (has_any({"sequence_len", "lora_r", "micro_batch_size", "datasets.0.type", "val_set_size"}))
    return OtherTool::Axolotl;
  return std::nullopt;
}

}  // namespace finetune
