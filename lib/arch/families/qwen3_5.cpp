#include "arch/family.h"

namespace finetune::families {

// Qwen3.5, 3.6 and 3.8 as published: qwen3_5_text beside a vision tower and a draft head.
Family qwen3_5() {
  Family family;
  family.defaults = R"({"tie_word_embeddings": false})";
  family.decoder_type = [](const Fields& /*text*/) -> std::string { return "qwen3_5_text"; };
  family.naming = nested_naming({"visual", "mtp"});
  family.vision = qwen3_5_vision;
  return family;
}

}  // namespace finetune::families
