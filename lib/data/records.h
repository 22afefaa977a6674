#pragma once

#include "data/dataset.h"

// Rows with all their columns, as the files have them. Training reads only the columns that make the tokens.
namespace finetune {

struct Records {
  std::vector<std::string> columns;  // in the files' order
  std::vector<OrderedJson> rows;     // by column, without the missing cells
};

// Every row of the config's data, in file order.
Records read_records(const Config& config);

// The rows that some of the config's examples were made from, in the order of `indices`.
Records records_of(const Config& config, const Examples& examples, std::span<const int64_t> indices);

}  // namespace finetune
