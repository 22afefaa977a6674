#pragma once

#include "run/trained_run.h"

namespace finetune {

struct ChosenRows {
  std::string name;  // for people
  Examples examples;
  int64_t left_out = 0;  // rows, since they were trained on
};

// Only the training split has rows that the run was trained on. An empty choice is an InputError.
ChosenRows choose_rows(const TrainedRun& run, const RowChoice& choice);

}  // namespace finetune
