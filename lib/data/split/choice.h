#pragma once

#include <functional>

#include "data/dataset.h"
#include "data/read/sources.h"
#include "data/split/split.h"

// Which rows go to which set: as the sets are given, as the data itself says, or as preprocessing.split does.
namespace finetune {

// The rows of some files.
struct Data {
  Table table;
  std::vector<Source> sources;
  std::vector<int64_t> ends;  // of each source's rows
};

struct ChosenSplit {
  SplitRows parts;
  bool drawn = false;  // as in Provenance
};

// `hash_of` is the same for equal rows.
ChosenSplit choose_split(const Config& config, const Data& data, Rows rows,
                         const std::function<uint64_t(int64_t row)>& hash_of, Notices& notices);

// Where a few long documents leave a set with under half of its share of the rows, cuts the sets anew between rows, so
// that at most two documents are divided.
void divide_documents(std::array<NumberedExamples, 3>& sets, const std::array<double, 3>& shares, Notices& notices);

}  // namespace finetune
