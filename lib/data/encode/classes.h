#pragma once

#include "data/encode/prompts.h"

// An output feature of `type: category`.
namespace finetune {

// Without the white space around it.
std::string label_in(const Cell& cell, const FeatureConfig& feature);

// One spelling for each class, of labels with their numbers of rows. Labels that are equal as numbers are one class.
// Others that look like one are an InputError, unless `similar` says what they are.
std::set<std::string> choose_spellings(const std::map<std::string, int64_t>& counts, SimilarLabels similar,
                                       const std::string& column);

// Each class's label, with the answer that it is trained as.
using Classes = std::map<std::string, TokenIds>;

// In tokens.
int64_t longest_class(const Classes& classes);

Classes classes_in(const Examples& examples, const Config& config);
// The same for the training rows, where too few or too many are an InputError.
Classes find_classes(const Examples& training, const Config& config);
// With every other spelling of a class's label replaced by the class's own.
Examples respelled(const Examples& examples, const Classes& classes, const Config& config);
// Such rows can only be classified wrongly. `rows` names them.
void warn_of_unknown_labels(const Examples& examples, std::string_view rows, const Classes& classes);

}  // namespace finetune
