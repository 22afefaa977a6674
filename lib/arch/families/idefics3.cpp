#include "arch/family.h"

namespace finetune::families {

// SmolVLM and Idefics3: a Llama beside a vision tower.
Family idefics3() {
  Family family;
  family.defaults = R"({"tie_word_embeddings": false})";
  family.decoder_type = [](const Fields& text) { return text.get<std::string>("model_type", "llama"); };
  family.naming = {.weight_prefix = "model.text_model.",
                   .module_prefix = "model.text_model.",
                   .towers = {"vision_model", "connector"}};
  family.vision = [](const Fields& /*file*/, const Fields& /*text*/) -> VisionSpec {
    return {.tower = VisionSpec::Tower::Idefics3};
  };
  return family;
}

}  // namespace finetune::families
