#pragma once

#include "arch/architecture.h"
#include "data/dataset.h"

namespace finetune {

// What tokenising needs to know about the model, with a new set of pictures.
inline ModelText model_text(const Architecture& model, const Config& config, std::time_t date = std::time(nullptr)) {
  return {model.tokenizer.folder, model.vocabulary, model.context, date,
          std::make_shared<PictureSet>(model.tokenizer.folder, model.vision.has_value(), config.preprocessing)};
}

}  // namespace finetune
