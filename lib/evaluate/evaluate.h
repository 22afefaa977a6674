#pragma once

#include "engine/base_cache.h"
#include "engine/placement.h"
#include "run/chosen_rows.h"

namespace finetune {

// The base and the adapter on the same rows. All ranks call these together, and get the same.

using Variants = std::vector<Variant>;

// {"data", "rows", "rows_left_out", "data_hash", "labels", "base": SCORES, "adapter": SCORES}, each as the objective
// gives them.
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
  bool every_turn = false;  // else each row's last
  bool bounded = false;     // an answer ends once it is too long to equal the expected one
};

std::vector<Sample> answer_rows(const TrainedRun& run, const Examples& rows, const AnswerRequest& request,
                                const Placement& place, BaseCache& bases);

// The share of answers that equal the expected one, but for white space around them.
double exact_match(const std::vector<Sample>& samples, std::string Sample::*answer);
std::string describe_sample(const Sample& sample);

// Into the run's directory and its report. Either may be empty. Scores replace only those of the same tokens.
// A directory that cannot be written gets a warning.
void record_evaluation(const TrainedRun& run, const OrderedJson& scores, const std::vector<Sample>& samples);

}  // namespace finetune
