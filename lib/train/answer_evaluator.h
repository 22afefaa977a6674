#pragma once

#include "objective/answers.h"
#include "train/job.h"

namespace finetune {

// Answers held-out rows greedily with the model in training, for a validation_metric such as json_match. All ranks make
// the same calls, and get the same results.
class AnswerEvaluator {
 public:
  AnswerEvaluator(const Job& job, MicroBatchRunner& runner, const BorrowedModel& borrowed);

  // Scores the split's first `rows` rows. No value if a rank was interrupted.
  std::optional<ScoredAnswers> evaluate(const std::string& split, const Examples& examples, int64_t rows);

 private:
  const Job& job_;
  MicroBatchRunner& runner_;
  BorrowedModel borrowed_;
  Prompter prompter_;
  std::map<std::string, std::vector<Sample>> samples_;  // by split
  std::optional<Rewards> command_;
  std::optional<Generator> generator_;  // made on first use, once the model is prepared
};

// The KV cache that the job's evaluations could use; empty if they generate nothing. A validation_metric that no
// validation row can have is an error.
CacheSize cache_for_evaluation(const Job& job);

}  // namespace finetune
