#pragma once

#include "arch/gguf_header.h"

namespace finetune {

// The tokenizer's files and the chat templates by name, as a model's folder has them. Takes all of the tokenizer's
// keys, and adds the special tokens' ids to `config`. The tokens are those that llama.cpp gives.
std::map<std::string, std::string> read_gguf_text_files(GgufHeader& file, Json& config);

}  // namespace finetune
