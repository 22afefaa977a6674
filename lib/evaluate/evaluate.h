#pragma once

#include "objective/answers.h"
#include "objective/evaluation.h"

// Evaluates a run's base and its adapter on the same rows. All ranks make the same calls, and get the same results.
namespace finetune {

using Variants = std::vector<Variant>;

// {"data", "rows", "rows_left_out", "data_hash", "labels"}, and each variant's metrics under its name.
OrderedJson score_rows(const TrainedRun& run, const ChosenRows& rows, const Variants& variants, const Placement& place,
                       BaseCache& bases);

// Shows the special tokens that the run taught, and those among the rows' labels.
Prompter prompter_of(const TrainedRun& run, const ModelText& text, const Examples& rows);

struct AnswerRequest {
  int64_t batch_size;
  Variants variants = {Variant::Base, Variant::Tuned};
  Grammar grammar;
};

// Gives each sample every variant's answer.
void answer_samples(const TrainedRun& run, const Prompter& prompter, std::vector<Sample>& samples,
                    const AnswerRequest& request, const Placement& place, BaseCache& bases);

// {"prompt", "expected", "base", "adapter"}, and "parent" if the parent has answered.
OrderedJson sample_to_json(const Sample& sample);
std::vector<std::string> picture_names(const Sample& sample);
// For the report: the first few pictures, as small JPEG files in Base64.
void add_thumbnails(const Sample& sample, OrderedJson& entry);
std::string describe_sample(const Sample& sample);

// A loaded classifier, for prompts of up to `longest_prompt` tokens.
class Classifier {
 public:
  Classifier(const TrainedRun& run, Variant variant, const Placement& place, int64_t longest_prompt, BaseCache& bases)
      : classes_(run.classes()), model_(run, variant, place, longest_prompt + longest_class(classes_), bases) {}

  std::vector<Classification> operator()(std::span<const TokenIds> prompts) {
    return classify(model_.runner, model_.packer({}), prompts, classes_).value();
  }

 private:
  Classes classes_;
  ScoringModel model_;
};

// A reward model's score for each example.
std::vector<double> reward_scores(const TrainedRun& run, const Examples& examples, const Placement& place,
                                  BaseCache& bases);

}  // namespace finetune
