#include "arch/family.h"

namespace finetune::families {

// Gemma 4 12B as published, which embeds pictures and sound without towers.
Family gemma4_unified() {
  Family family;
  family.defaults = R"({"tie_word_embeddings": true})";
  family.decoder_type = [](const Fields& /*text*/) -> std::string { return "gemma4_unified_text"; };
  family.naming = nested_naming({"vision_embedder", "embed_vision", "embed_audio"});
  family.caps_logits = true;
  return family;
}

}  // namespace finetune::families
