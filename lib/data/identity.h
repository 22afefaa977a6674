#pragma once

#include "data/dataset.h"

namespace finetune {

// What a run knows its data by. All are hashes. The first release stored only `tokens`.
struct DataIdentity {
  std::string tokens;
  std::string rows;
  std::string recipe;
};

DataIdentity identify(const Splits& splits);

// Why the splits are not those that a run began with.
struct DataChange {
  bool by_program;    // the files are the same, as far as can be told, but this release reads them otherwise
  std::string cause;  // "the data has changed"
};

std::optional<DataChange> find_change(const DataIdentity& before, const DataIdentity& now,
                                      const Corrections& corrections);

}  // namespace finetune
