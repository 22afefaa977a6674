#pragma once

#include "data/encode/prompts.h"

// An output feature of `type: category`.
namespace finetune {

// Without the white space around it.
std::string label_in(const Cell& cell, const FeatureConfig& feature);

// Each label, with the answer that it is trained as.
using Classes = std::map<std::string, TokenIds>;

// Those of the training rows. Too few or too many are an InputError, and so are two that look like one.
Classes find_classes(const Examples& training, const Config& config);
// Such rows can only be classified wrongly. `rows` names them.
void warn_of_unknown_labels(const Examples& examples, std::string_view rows, const Classes& classes);

}  // namespace finetune
