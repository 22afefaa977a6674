#pragma once

#include <functional>

#include "data/dataset.h"
#include "data/read/sources.h"

// Sampling and splitting as Ludwig does them: the same seed and data give the same rows, in the same order.
namespace finetune {

using SplitRows = std::array<Rows, 3>;  // training, validation, test

struct ChosenSplit {
  SplitRows parts;
  bool drawn = false;  // as in Provenance
};

// A shuffled random subset; or every row in order, if the config asks for no sample.
Rows sample_rows(int64_t rows, const PreprocessingConfig& config, int64_t seed);

// Splits by the config's separate sets, else by the data's own splits, else as preprocessing.split says.
// `hash_of` is the same for equal rows.
ChosenSplit choose_split(const Config& config, const SourceRows& data, Rows rows,
                         const std::function<uint64_t(int64_t row)>& hash_of, Notices& notices);

// If a few long documents leave a split with under half of its share of the examples, splits again between examples,
// dividing at most two documents.
void divide_documents(std::array<NumberedExamples, 3>& sets, const std::array<double, 3>& shares, Notices& notices);

}  // namespace finetune
