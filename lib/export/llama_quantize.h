#pragma once

#include <optional>
#include <string>

#include "base/files.h"

// llama.cpp's own program, for the types that we do not write.
namespace finetune {

// On PATH.
std::optional<fs::path> find_llama_quantize();

// A failure is a MachineError with the end of what it printed.
void run_llama_quantize(const fs::path& program, const fs::path& from, const fs::path& to, const std::string& type);

// For a shell.
std::string llama_quantize_command(const fs::path& from, const fs::path& to, const std::string& type);

}  // namespace finetune
