#include "arch/family.h"

namespace finetune::families {

// Their mixtures of experts as published: qwen3_5_moe_text beside a vision tower and a draft head.
Family qwen3_5_moe() {
  Family family;
  family.defaults = R"({"tie_word_embeddings": false})";
  family.decoder_type = [](const Fields& /*text*/) -> std::string { return "qwen3_5_moe_text"; };
  family.naming = nested_naming({"visual", "mtp"});
  family.naming.vllm_takes_stacks = true;
  family.vision = qwen3_5_vision;
  return family;
}

}  // namespace finetune::families
