#pragma once

#include "adapter/peft.h"

namespace finetune {

// Writes a folder for vLLM's --lora-modules. For most families vLLM wants each expert's modules under keys of their
// own, where PEFT stacks them. An adapter that vLLM cannot hold is a ConfigError.
void write_vllm_adapter(const fs::path& folder, const Architecture& model, const PeftAdapter& adapter,
                        const Tensor& flat, at::ScalarType dtype);

// Writes a saved adapter with the keys of the decoder's own class, which AutoModelForCausalLM may choose for a
// multimodal checkpoint. A tower's tensors are left out.
void write_text_adapter(const fs::path& folder, const PeftAdapter& adapter, at::ScalarType dtype);

// Whether the folder holds nothing but what one of the two writes.
bool is_exported_adapter(const fs::path& folder);

}  // namespace finetune
