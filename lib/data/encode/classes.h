#pragma once

#include "data/encode/prompts.h"

// An output feature of `type: category`.
namespace finetune {

// The cell's text without surrounding white space, in lower case if the feature asks for that.
std::string label_in(const Cell& cell, const FeatureConfig& feature);

// Chooses one spelling for each class, given each label's number of rows. Labels that are equal as numbers are one
// class. Other labels that look alike are an InputError, unless `similar` says to merge them or keep them distinct.
std::set<std::string> choose_spellings(const std::map<std::string, int64_t>& counts, SimilarLabels similar,
                                       const std::string& column);

// Each class's label, with the tokens of its answer.
using Classes = std::map<std::string, TokenIds>;

// In tokens.
int64_t longest_class(const Classes& classes);

Classes classes_in(const Examples& examples, const Config& config);
// classes_in for the training rows, where too few or too many classes are an InputError.
Classes find_classes(const Examples& training, const Config& config);
// The examples, with each label replaced by the chosen spelling of its class.
Examples respelled(const Examples& examples, const Classes& classes, const Config& config);
// Warns of labels that no class has, since their rows always count as wrong. `rows` names the examples in the warning.
void warn_of_unknown_labels(const Examples& examples, std::string_view rows, const Classes& classes);

}  // namespace finetune
