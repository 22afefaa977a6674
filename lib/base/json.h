#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "base/files.h"

namespace finetune {

using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;  // for what people read; look-ups are linear

constexpr int kMaxJsonDepth = 256;

// Broken or too deeply nested JSON is an InputError that names `source`.
Json parse_json(std::string_view text, std::string_view source);
Json read_json(const fs::path& path);

// Broken UTF-8 becomes U+FFFD. A negative indent gives one line.
std::string dump_json(const OrderedJson& value, int indent = -1);
void write_json(const fs::path& path, const OrderedJson& value);

}  // namespace finetune
