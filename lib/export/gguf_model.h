#pragma once

#include "export/export.h"
#include "export/kept_change.h"
#include "run/prompt_format.h"

namespace finetune {

void write_gguf_model(const fs::path& path, MergedWeights& weights, const Prompter& prompter,
                      const PromptFormat& format, StoredType type);
void write_gguf_adapter(const fs::path& path, const Architecture& model, const AdapterValues& adapter, StoredType type);

// Those rows as a GGUF model in float16 has them.
Tensor read_gguf_rows(std::string_view file, const Architecture& model, const ChangedRows& rows);

}  // namespace finetune
