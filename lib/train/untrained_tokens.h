#pragma once

#include "data/examples.h"
#include "model/model.h"

namespace finetune {

// Warns of special tokens in the rows that the base never learned, as a base model's chat markers often are.
// `folder` holds the tokenizer, which is loaded only if some embedding looks untrained.
void warn_of_untrained_tokens(const Model& model, const AdapterStyle& adapter, const Examples& rows);

}  // namespace finetune
