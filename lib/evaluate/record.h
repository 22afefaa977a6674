#pragma once

#include "evaluate/evaluate.h"

namespace finetune {

// Writes into the run's directory and its report. Any of the three may be empty. New results replace only the same kind
// of results on the same tokens. A directory that cannot be written gets a warning.
void record_evaluation(const TrainedRun& run, OrderedJson scores, const std::vector<Sample>& samples,
                       const ScoredAnswers& scored = {});

}  // namespace finetune
