#pragma once

#include <string>

#include "base/files.h"

// llama.cpp's own program, for the types that we do not write.
namespace finetune {

// On PATH. Its absence is a MachineError.
fs::path find_llama_quantize();

// A failure is a MachineError with the end of what it printed.
void run_llama_quantize(const fs::path& from, const fs::path& to, const std::string& type);
// The way back, to float16.
void dequantise_gguf(const fs::path& from, const fs::path& to);

}  // namespace finetune
