#pragma once

#include "data/dataset.h"

namespace finetune {

// What a run knows its data by. All are hashes, and a run may have only the first.
struct DataIdentity {
  std::string tokens;
  std::string rows;
  std::string recipe;
};

DataIdentity identify(const Splits& splits);

// Such as "the data has changed", unless the files are those of a run that began at `started`. The same files may give
// other tokens now, where a later release reads them better.
std::optional<std::string> find_change(const DataIdentity& before, std::time_t started, const Splits& splits);

}  // namespace finetune
