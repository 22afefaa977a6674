#pragma once

#include "export/export.h"
#include "export/prompt_format.h"

namespace finetune {

void write_gguf_model(const fs::path& path, MergedWeights& weights, const Prompter& prompter,
                      const PromptFormat& format, StoredType type);
void write_gguf_adapter(const fs::path& path, const Architecture& model, const AdapterValues& adapter, StoredType type);

}  // namespace finetune
