#pragma once

#include <array>
#include <utility>

#include "config/config.h"
#include "data/read/table.h"
#include "hub/splits.h"

namespace finetune {

// Two parts in which each value of the column has its usual share, drawn as scikit-learn's train_test_split draws
// them. A value that occurs once stays in the first part, as in Ludwig.
std::pair<Rows, Rows> stratify(const Table& table, size_t column, const Rows& rows, double second_share, int64_t seed);

// Ludwig's sampling and splits: the same seed and data give the same rows, in the same order.

using SplitRows = std::array<Rows, 3>;  // training, validation, test

// A random subset, shuffled; or every row in order, if no sample is asked for.
Rows sample_rows(int64_t rows, const PreprocessingConfig& config, int64_t seed);

// By any type but `auto`, which is random here.
SplitRows split_rows(const Table& table, Rows rows, const SplitConfig& config, int64_t seed);

// The set that a cell of the split column names: by 0, 1 or 2, or by a word such as `train`.
std::optional<Part> part_marked(std::string_view cell);

// Of the random split, before small held-out sets are raised.
std::array<int64_t, 3> sizes_by_shares(int64_t count, const std::array<double, 3>& shares);

}  // namespace finetune
