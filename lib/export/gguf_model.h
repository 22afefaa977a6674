#pragma once

#include "export/kept_change.h"
#include "run/prompt_format.h"

// Models and adapters for llama.cpp. A model that llama.cpp would compute differently, or a tokenizer that llama.cpp
// has no name for, is a ConfigError.
namespace finetune {

void write_gguf_model(const fs::path& path, MergedWeights& weights, const Prompter& prompter,
                      const PromptFormat& format, StoredType type);
// If the base is a GGUF model, the adapter has its architecture, and divides the modules among tensors as it does.
void write_gguf_adapter(const fs::path& path, const Architecture& model, const AdapterValues& adapter, StoredType type,
                        const GgufWeights* base);

// Reads the rows back from an exported model, in Transformers' order.
Tensor read_gguf_rows(const GgufMapping& file, const GgufTensors& tensors, const Architecture& model,
                      const ChangedRows& rows);

// In modelfile.cpp. Writes Ollama's Modelfile beside a GGUF file: the chat template in Go's syntax, the stop tokens and
// the sampling settings. If another model or the user has the name `Modelfile`, the name is <gguf>.Modelfile.
// With `base`, the file is an adapter for that one. `projector` lies beside the file.
void write_modelfile(const fs::path& gguf, const Prompter& prompter, const PromptFormat& format,
                     const std::optional<fs::path>& base, const std::optional<fs::path>& projector = {});

}  // namespace finetune
