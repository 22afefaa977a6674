#pragma once

#include "run/prompt_format.h"

namespace finetune {

// Ollama's description of a GGUF file, beside it: the chat template in Go's syntax, where answers end, and how they are
// sampled. It is named `Modelfile`, unless another model's or the user's own is there.
void write_modelfile(const fs::path& gguf, const Prompter& prompter, const PromptFormat& format);

}  // namespace finetune
