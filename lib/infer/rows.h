#pragma once

#include "data/sources.h"
#include "infer/trained_run.h"

namespace finetune {

// Which of the config's rows a command is to use.
struct RowChoice {
  enum class Kind { HeldOut, Full, Training, Validation, Test };  // HeldOut: the test rows, or else the validation rows

  Kind kind = Kind::HeldOut;
  std::optional<int64_t> limit;  // the first so many
};

struct ChosenRows {
  std::string name;  // for people
  Examples examples;
};

// The config with `dataset`, or else its training rows' file, as its only data.
Config with_only(Config config, const std::optional<std::string>& dataset);

// An empty choice is an InputError.
ChosenRows choose_rows(const TrainedRun& run, const RowChoice& choice);

}  // namespace finetune
