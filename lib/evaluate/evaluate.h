#pragma once

#include "objective/evaluation.h"

// Evaluates a run's base and its adapter on the same rows. All ranks make the same calls, and get the same results.
namespace finetune {

using Variants = std::vector<Variant>;

// {"data", "rows", "rows_left_out", "data_hash", "labels", "base": METRICS, "adapter": METRICS}.
OrderedJson score_rows(const TrainedRun& run, const ChosenRows& rows, const Variants& variants, const Placement& place,
                       BaseCache& bases);

struct Sample {
  int64_t row;
  std::string prompt;
  std::string expected;
  std::string base;
  std::string adapter;
};

struct AnswerRequest {
  int64_t batch_size;
  Variants variants = {Variant::Base, Variant::Tuned};
  bool every_turn = false;  // else only each row's last turn
  bool bounded = false;     // an answer ends once it is too long to equal the expected answer
};

std::vector<Sample> answer_rows(const TrainedRun& run, const Examples& rows, const AnswerRequest& request,
                                const Placement& place, BaseCache& bases);

// The fraction of answers that equal the expected answer, ignoring white space around both.
double exact_match(const std::vector<Sample>& samples, std::string Sample::*answer);
std::string describe_sample(const Sample& sample);

// Writes into the run's directory and its report. Scores or samples may be empty. New scores replace only the scores of
// the same tokens. A directory that cannot be written gets a warning.
void record_evaluation(const TrainedRun& run, const OrderedJson& scores, const std::vector<Sample>& samples);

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
