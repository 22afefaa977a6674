#pragma once

#include "adapter/peft.h"

namespace finetune {

// Writes a folder for vLLM's --lora-modules. For most families vLLM wants each expert's modules under keys of their
// own, where PEFT stacks them. An adapter that vLLM cannot hold is a ConfigError.
void write_vllm_adapter(const fs::path& folder, const Architecture& model, const PeftAdapter& adapter,
                        const Tensor& flat, at::ScalarType dtype);

// Whether the folder holds nothing but what write_vllm_adapter writes.
bool is_vllm_adapter(const fs::path& folder);

}  // namespace finetune
