#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/files.h"
#include "data/notices.h"
#include "data/read/table.h"

// Each read_ function adds one file's rows to the table. `file` names it in messages.
namespace finetune {

// The extension in lower case, behind any .gz.
std::string format_of(const fs::path& file);

// Tells the format by the content, since files are often misnamed.
void read_rows(std::string bytes, const std::string& file, Table& table, Notices& notices,
               const std::optional<std::string>& encoding = {});

// CSV and its kin. The header, and with it the delimiter, is the first line that names some of the columns.
void read_delimited(std::string_view text, const std::string& file, Table& table, Notices& notices);

// Objects one after another or in a list, or one object that holds the list or the columns.
void read_json_rows(std::string_view text, const std::string& file, Table& table);

enum class ArrowFormat { Parquet, File, Stream };  // Feather is an Arrow file; the datasets library writes streams

// These two refuse to expand past `limit` bytes, by calling the third.
void read_arrow_rows(std::string_view bytes, ArrowFormat format, const std::string& file, int64_t limit, Table& table);
std::string gunzip(std::string_view bytes, const std::string& file, int64_t limit);
[[noreturn]] void refuse_expansion(const std::string& file, int64_t limit);

}  // namespace finetune
