#include "arch/family.h"

namespace finetune::families {

// Gemma 4 as published: gemma4_text beside towers for pictures and sound.
Family gemma4() {
  Family family;
  family.defaults = R"({"tie_word_embeddings": true})";
  family.decoder_type = [](const Fields& /*text*/) -> std::string { return "gemma4_text"; };
  family.naming = nested_naming({"vision_tower", "audio_tower", "embed_vision", "embed_audio"});
  family.naming.vllm_takes_stacks = true;
  family.caps_logits = true;
  return family;
}

}  // namespace finetune::families
