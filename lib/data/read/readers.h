#pragma once

#include "base/files.h"
#include "data/notices.h"
#include "data/read/table.h"

// Each read_ function adds one file's rows to the table. `file` names the file in messages.
namespace finetune {

// A text file's content as UTF-8. Where every line ends in CRLF, or every line in CR, the ends become LF.
std::string decode_text(std::string bytes, std::string_view file, const std::optional<std::string>& encoding);

// The extension in lower case, ignoring a final .gz.
std::string format_of(const fs::path& file);

// Tells the format by the content, since files are often misnamed.
void read_rows(std::string bytes, const std::string& file, Table& table, Notices& notices,
               const std::optional<std::string>& encoding = {});

// The same from a path. Parquet and Arrow, which may be full of pictures, are never in memory as a whole.
void read_rows_from(const fs::path& path, const std::string& file, Table& table, Notices& notices,
                    const std::optional<std::string>& encoding);

// CSV, TSV and the like. The header, which also gives the delimiter, is the first line that names requested columns.
void read_delimited(std::string_view text, const std::string& file, Table& table, Notices& notices);

// Objects one after another or in a list, or one object that holds the list or the columns.
void read_json_rows(std::string_view text, const std::string& file, Table& table);

enum class ArrowFormat { Parquet, File, Stream };  // Feather is an Arrow file; the datasets library writes streams

// read_arrow_rows and gunzip call refuse_too_large if the data decompresses to more than `limit` bytes.
void read_arrow_rows(std::string_view bytes, ArrowFormat format, const std::string& file, int64_t limit, Table& table,
                     const std::function<void()>& after_batch = {});
std::string gunzip(std::string_view bytes, const std::string& file, int64_t limit);
[[noreturn]] void refuse_too_large(const std::string& file, int64_t limit);

}  // namespace finetune
