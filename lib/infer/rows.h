#pragma once

#include "data/sources.h"
#include "infer/trained_run.h"

namespace finetune {

struct ChosenRows {
  std::string name;  // for people
  Examples examples;
};

// The config with `dataset`, or else its training rows' file, as its only data.
Config with_only(Config config, const std::optional<std::string>& dataset);

// An empty choice is an InputError.
ChosenRows choose_rows(const TrainedRun& run, const RowChoice& choice);

}  // namespace finetune
