#pragma once

#include "model/merged_weights.h"

namespace finetune {

struct FolderFormat {
  at::ScalarType dtype;
  // With these two, the layers' matrices are stored as bitsandbytes does.
  std::optional<QuantizationConfig> quantization;
  std::function<FrozenMatrix(const ModulePlace&)> quantise;
};

// Makes a Hugging Face model folder, tensor by tensor, with the base's tokenizer and the config's chat template and
// RoPE scaling.
void write_model_folder(const fs::path& folder, MergedWeights& weights, const FolderFormat& format,
                        const Config& config);

}  // namespace finetune
