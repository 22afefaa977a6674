#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "data/read/table.h"

// The values by which rows are split.
namespace finetune {

// Ludwig's hash of a cell, which keeps a row in its split as the dataset grows.
uint32_t split_hash(const Cell& cell);

// A finite number, with nothing else in the text.
std::optional<double> read_number(std::string_view text);

// Seconds since 1970, from ISO 8601 or the like: the year comes first, and the time and zone may be left out.
// 01/02/2024 is two different days, so it is not read.
std::optional<double> read_time(std::string_view text);

}  // namespace finetune
