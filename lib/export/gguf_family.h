#pragma once

#include "export/gguf_file.h"

// How llama.cpp describes each family. A model that it would compute otherwise than we do is refused, with what to do.
namespace finetune {

std::string gguf_architecture(const Architecture& model);

// Its sizes, norms, scales, windows and RoPE.
void add_hyperparameters(GgufFile& file, const Architecture& model, const Config& config);

// From the names of a layer's modules in Transformers.
std::map<std::string, std::string> gguf_layer_names(const Architecture& model);

// A module's weight, bias or LoRA B, with its rows in llama.cpp's order.
Tensor in_llama_cpp_order(const Tensor& rows, const std::string& module, const Architecture& model);

[[noreturn]] void refuse_gguf(const Architecture& model, std::string_view feature);

}  // namespace finetune
