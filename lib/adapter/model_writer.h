#pragma once

#include "adapter/merged_weights.h"

namespace finetune {

struct FolderFormat {
  at::ScalarType dtype;
  // With these two, the layers' matrices are stored as bitsandbytes does.
  std::optional<QuantizationConfig> quantization;
  std::function<FrozenMatrix(const ModulePlace&)> quantise;
  std::optional<std::string> chat_template;  // in place of the config's
};

// Makes a Hugging Face model folder, tensor by tensor, with the base's tokenizer and the config's chat template and
// RoPE scaling.
void write_model_folder(const fs::path& folder, MergedWeights& weights, const FolderFormat& format,
                        const Config& config);

// Nothing, if the folder holds weights and only such files as write_model_folder writes.
std::optional<std::string> why_not_a_written_model(const fs::path& folder);

}  // namespace finetune
