#pragma once

#include "arch/architecture.h"
#include "export/gguf_file.h"
#include "run/prompt_format.h"

// The keys of a GGUF model, which gguf_model.cpp writes before the tensors.
namespace finetune {

[[noreturn]] void refuse_gguf(const Architecture& model, std::string_view feature);

// In gguf_keys.cpp. The sizes and RoPE. Refuses a model that llama.cpp would compute differently.
void add_hyperparameters(GgufFile& file, const Architecture& model, const Config& config);

// In gguf_tokenizer.cpp. The vocabulary, special tokens, chat template and sampling settings, and the name, which may
// affect tokenising.
void add_tokenizer(GgufFile& file, const Architecture& model, const Prompter& prompter, const PromptFormat& format);

}  // namespace finetune
