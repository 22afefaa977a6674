#pragma once

#include "data/read/sources.h"
#include "run/trained_run.h"

namespace finetune {

struct ChosenRows {
  std::string name;  // for people
  Examples examples;
};

// The config with its dataset, or else its training set, as its only data.
Config without_held_out_sets(Config config);

// An empty choice is an InputError.
ChosenRows choose_rows(const TrainedRun& run, const RowChoice& choice);

}  // namespace finetune
