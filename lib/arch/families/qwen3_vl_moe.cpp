#include "arch/family.h"

namespace finetune::families {

// Qwen3-VL's mixtures of experts: the same tower, beside qwen3_vl_moe_text.
Family qwen3_vl_moe() {
  Family family = qwen3_vl();
  family.decoder_type = [](const Fields& /*text*/) -> std::string { return "qwen3_vl_moe_text"; };
  family.naming.vllm_takes_stacks = true;
  return family;
}

}  // namespace finetune::families
