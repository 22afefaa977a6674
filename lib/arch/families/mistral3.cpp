#include "arch/family.h"

namespace finetune::families {

// Mistral Small 3 and Ministral 3 as published: a decoder beside a vision tower.
Family mistral3() {
  Family family;
  family.decoder_type = [](const Fields& text) { return text.get<std::string>("model_type", "mistral"); };
  family.naming = llava_naming();
  return family;
}

}  // namespace finetune::families
