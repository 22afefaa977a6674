#pragma once

#include "objective/classifier.h"
#include "run/loaded_model.h"

// The predictions of runs that do not generate. All ranks call these together, and get the same.
namespace finetune {

// Loads a classifier, for prompts of up to that many tokens.
class Classifier {
 public:
  Classifier(const TrainedRun& run, Variant variant, const Placement& place, int64_t longest_prompt, BaseCache& bases);

  std::vector<Classification> operator()(std::span<const TokenIds> prompts);

 private:
  Classes classes_;
  LoadedModel loaded_;
  PassRunner runner_;
};

// A reward model's score for each example.
std::vector<double> reward_scores(const TrainedRun& run, const Examples& examples, const Placement& place,
                                  BaseCache& bases);

}  // namespace finetune
