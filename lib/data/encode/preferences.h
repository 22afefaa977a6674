#pragma once

#include "data/encode/encoder.h"

// What preference rows have beyond a prompt and an answer, whatever their kind.
namespace finetune {

std::vector<Table::Column> preference_columns(const TrainerConfig& trainer);

// Missing unless the row is a pair.
Cell rejected_cell(const TrainerConfig& trainer, const Table& table, int64_t row);

// Marks what `answers` gives as a pair or, for KTO, as one good or bad answer. Drops the rows that are neither.
RowEncoder with_roles(RowEncoder answers, const TrainerConfig& trainer, const std::string& rejected_column,
                      const Table& table, Rows& rows, Notices& notices);

}  // namespace finetune
