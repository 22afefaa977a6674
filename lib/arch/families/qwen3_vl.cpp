#include "arch/family.h"

namespace finetune::families {

// Qwen3-VL: qwen3_vl_text beside a vision tower, which also feeds the decoder's first layers.
Family qwen3_vl() {
  Family family;
  family.defaults = R"({"tie_word_embeddings": false})";
  family.decoder_type = [](const Fields& /*text*/) -> std::string { return "qwen3_vl_text"; };
  family.naming = nested_naming({"visual"});
  family.vision = qwen3_vl_vision;
  return family;
}

}  // namespace finetune::families
