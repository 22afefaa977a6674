#pragma once

#include "config/config.h"
#include "data/notices.h"
#include "data/read/table.h"

namespace finetune {

// Fills the feature's missing cells among `rows`, or removes those rows, as its strategy says.
void handle_missing(const FeatureConfig& feature, Table& table, Rows& rows, Notices& notices);

// Those of `rows` that have nothing in the column.
Rows rows_without(const Table& table, size_t column, Rows rows);

// Removes the rows that have nothing in the column.
void drop_missing(const std::string& column, const Table& table, Rows& rows, Notices& notices);
// And those that have only white space.
void drop_blank(const std::string& column, const Table& table, Rows& rows, Notices& notices);

}  // namespace finetune
