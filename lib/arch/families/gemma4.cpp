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
  family.vision = [](const Fields& /*file*/, const Fields& text) -> VisionSpec {
    const bool two_way = text.get<Json>("use_bidirectional_attention", Json()) == "vision";
    return {.tower = VisionSpec::Tower::Gemma4,
            .two_way = two_way ? VisionSpec::TwoWay::SlidingLayers : VisionSpec::TwoWay::Nowhere,
            .looked_up_id = text.get<int64_t>("pad_token_id", 0)};
  };
  return family;
}

}  // namespace finetune::families
