#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "options.h"

// The values of flags. Each throws a ConfigError that says what it expects.
namespace finetune {

int parse_integer(const std::string& text, int lowest, int highest);
// A count from 1, or the word for none.
std::optional<int> parse_count_or(const std::string& word, const std::string& text, int highest);
// Seconds, from 90, 90s, 90m, 2h, 1d, M:SS or H:MM:SS.
double parse_duration(const std::string& text);
DeviceChoice parse_device(const std::string& text);
log::Level parse_log_level(const std::string& text);
RowChoice::Kind parse_split(const std::string& text);
ExportFormat parse_format(const std::string& text);
StoredType parse_stored_type(const std::string& text);
// One that only llama-quantize writes, as it spells it.
std::optional<std::string> parse_llama_type(const std::string& text);
bool parse_is_original(const std::string& text);
// Ludwig takes a fraction of the device, and earlier took MiB; a size with its unit works too.
Override parse_memory_limit(const std::string& text);

}  // namespace finetune
