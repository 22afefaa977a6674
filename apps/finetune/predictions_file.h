#pragma once

#include "data/records.h"
#include "options.h"
#include "run/trained_run.h"

// The file of `predict --output`, which has the input's columns beside each answer.
namespace finetune {

// The rows that `predict` answers: those of `examples` if it has any, else those that the flags name. Empty without
// --output, and for prompts that come from no dataset.
Records input_records(const Options& options, const TrainedRun& run, Examples examples = {});

// An input's column that has the name of one of the predictions' gets `input_` before its name.
void write_predictions(const fs::path& path, std::vector<OrderedJson> predictions, const Records& inputs);

}  // namespace finetune
