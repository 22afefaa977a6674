#pragma once

#include "export/export.h"

// Llama, Mistral and Qwen models, under llama.cpp's names. Other families are refused, with what to do.
namespace finetune {

void write_gguf_model(const fs::path& path, MergedWeights& weights, const TrainedRun& run, StoredType type);
void write_gguf_adapter(const fs::path& path, const Architecture& model, const AdapterValues& adapter, StoredType type);

}  // namespace finetune
