#pragma once

#include "options.h"

// Parsers for the values of flags. A bad value is a ConfigError that says what is expected.
namespace finetune {

int parse_count(const std::string& text, int lowest, int highest);
// A count from 1, or no value for `word`.
std::optional<int> parse_count_or(const std::string& text, const std::string& word, int highest);
// Seconds, from 90, 90s, 90m, 2h, 1d, M:SS or H:MM:SS.
double parse_duration(const std::string& text);
DeviceChoice parse_device(const std::string& text);
log::Level parse_log_level(const std::string& text);
RowChoice::Kind parse_split(const std::string& text);
ExportFormat parse_format(const std::string& text);
StoredType parse_stored_type(const std::string& text);
// A type that only llama-quantize writes, in llama-quantize's spelling. No value for any other text.
std::optional<std::string> parse_llama_type(const std::string& text);
bool parse_is_original(const std::string& text);
// A fraction of the device or a number of MiB, as versions of Ludwig take, or a size with its unit.
Override parse_memory_limit(const std::string& text);

}  // namespace finetune
