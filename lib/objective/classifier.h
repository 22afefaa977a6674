#pragma once

#include "objective/objective.h"

// A classifier scores every label as the answer to the prompt, which they share.
namespace finetune {

struct Classification {
  std::string label;  // the likeliest
  std::map<std::string, double> probabilities;
};

// From each label's log-likelihood, all of which are finite.
std::vector<double> class_probabilities(std::vector<double> log_likelihoods);

// `packer` gives the settings for sharing. Nothing if a rank was interrupted.
std::optional<std::vector<Classification>> classify(PassRunner& runner, const Packer& packer,
                                                    std::span<const TokenIds> prompts, const Classes& classes);

// accuracy, f1_macro; precision, recall and f1 by label; and confusion, by the true label and then the predicted one.
// That has a row for every label, and only the counts that are not 0.
std::optional<Json> evaluate_classifier(PassRunner& runner, const Split& split, const Classes& classes);

}  // namespace finetune
