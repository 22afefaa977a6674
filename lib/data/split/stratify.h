#pragma once

#include <utility>

#include "data/read/table.h"

namespace finetune {

// Two parts in which each value of the column has its usual share, drawn as scikit-learn's train_test_split draws
// them. A value that occurs once stays in the first part, as in Ludwig.
std::pair<Rows, Rows> stratify(const Table& table, size_t column, const Rows& rows, double second_share, int64_t seed);

}  // namespace finetune
