#pragma once

#include "evaluate/evaluate.h"

// How well a run does its task: the scores of generated answers, and the rows that it does worst on.
namespace finetune {

// Adds each variant's scores to `scores`, which is from score_rows. Returns the last variant's, answer by answer.
ScoredAnswers add_task_scores(const TrainedRun& run, const ChosenRows& rows, const std::vector<Sample>& samples,
                              const Variants& variants, const Placement& place, OrderedJson& scores);

// These two give a list of {"line", "file", "unit", "prompt", "expected", "response", "scores"}, the worst first.
OrderedJson worst_answers(const Examples& rows, const std::vector<Sample>& samples, const ScoredAnswers& scored,
                          Variant variant, int64_t count);
// The answers with the highest mean loss, and what the model says in their place. Each also has its `loss`.
OrderedJson highest_losses(const TrainedRun& run, const Examples& rows, const AnswerRequest& request, int64_t count,
                           const Placement& place, BaseCache& bases);

}  // namespace finetune
