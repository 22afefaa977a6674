#pragma once

#include <array>

#include "config/config.h"
#include "data/notices.h"
#include "data/read/table.h"

// Ludwig's sampling and splits: the same seed and data give the same rows, in the same order.
namespace finetune {

using SplitRows = std::array<Rows, 3>;  // training, validation, test

// A random subset, shuffled; or every row in order, if no sample is asked for.
Rows sample_rows(int64_t rows, const PreprocessingConfig& config, int64_t seed);

SplitRows split_rows(const Table& table, Rows rows, const SplitConfig& config, int64_t seed, Notices& notices);

}  // namespace finetune
