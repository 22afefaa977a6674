#pragma once

#include "objective/objective.h"

// What the objectives' evaluations share.
namespace finetune {

// Calls `body` for blocks of the split's rows, each from one dataset, until it gives false. Says whether it never did.
bool for_blocks(const Split& split, const std::function<bool(std::span<const int64_t>)>& body);

// A mean over all rows, and over each dataset's.
class MeanLoss {
 public:
  void add(int32_t dataset, double sum, double terms);
  double terms() const;
  // `loss`, and `datasets`.
  Json to_json(const Config& config) const;

 private:
  std::map<int32_t, std::pair<double, double>> by_dataset_;  // the sum, and its terms
};

// Adds an example that learns the answer after the prompt, cut to `max_length`.
void add_answered(std::span<const int32_t> prompt, std::span<const int32_t> answer, ExamplesBuilder& examples,
                  int64_t max_length = INT64_MAX);

double total_of(const std::vector<float>& values);

}  // namespace finetune
