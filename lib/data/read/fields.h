#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "data/read/table.h"

// Fields inside a cell, which a config names as meta.question, answers.text[0] or turns[-1][content].
namespace finetune {

// The keys and indices behind the column's own name, which is the first. One part if it names no field.
std::vector<std::string> field_path(std::string_view name);

// Missing if the cell has no such field. Its text is kept in `text`.
Cell field_of(Cell cell, std::span<const std::string> path, std::string& text);

}  // namespace finetune
