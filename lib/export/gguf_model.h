#pragma once

#include "export/export.h"
#include "export/gguf_file.h"

namespace finetune {

// The run's vocabulary, special tokens and chat template. A tokenizer that llama.cpp has no name for is refused.
void add_tokenizer(GgufFile& file, const TrainedRun& run);

// Llama, Mistral and Qwen models, under llama.cpp's names. Other families are refused, with what to do.

void write_gguf_model(const fs::path& path, MergedWeights& weights, const TrainedRun& run, StoredType type);
void write_gguf_adapter(const fs::path& path, const Architecture& model, const AdapterValues& adapter, StoredType type);

}  // namespace finetune
