#include "arch/family.h"

namespace finetune::families {

// Gemma 3 from 4B up: gemma3_text beside a vision tower.
Family gemma3() {
  Family family;
  family.decoder_type = [](const Fields& /*text*/) -> std::string { return "gemma3_text"; };
  family.naming = llava_naming();
  family.vision = [](const Fields& /*file*/, const Fields& /*text*/) -> VisionSpec {
    return {.tower = VisionSpec::Tower::Gemma3, .two_way = VisionSpec::TwoWay::AllLayers};
  };
  return family;
}

}  // namespace finetune::families
