#pragma once

#include <string>
#include <vector>

#include "base/json.h"

namespace finetune {

using TextRows = std::vector<std::vector<std::string>>;  // the first is the header

// A value for people to read: a dash for null, and a fraction to four digits.
std::string show(const Json& value);
// In aligned columns, for a terminal.
std::string format_table(const TextRows& rows);
// A cell that a spreadsheet would take for a formula gets an apostrophe before it. A number is no formula.
std::string format_csv(const TextRows& rows);
// Objects with the same keys: exactly, as JSON Lines, if the file's name ends in .jsonl; else as CSV.
void write_records(const fs::path& path, const std::vector<OrderedJson>& records);

std::string escape_html(std::string_view text);

}  // namespace finetune
