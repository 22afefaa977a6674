#pragma once

#include "export/gguf_file.h"
#include "run/prompt_format.h"

namespace finetune {

// The vocabulary, special tokens, chat template and sampling settings. A tokenizer that llama.cpp has no name for is
// refused.
void add_tokenizer(GgufFile& file, const Prompter& prompter, const PromptFormat& format);

// The model's name, by which llama.cpp also decides whether special tokens swallow the white space after them.
std::string gguf_model_name(const Architecture& model, const Prompter& prompter);

}  // namespace finetune
