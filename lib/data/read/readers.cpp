#include "data/read/readers.h"

#include <sys/resource.h>
#include <zlib.h>

#include <array>
#include <memory>

#include "base/error.h"
#include "base/resources.h"
#include "base/strings.h"
#include "base/unicode.h"

namespace finetune {
namespace {

std::optional<ArrowFormat> arrow_format(std::string_view bytes) {
  if (bytes.starts_with("PAR1")) return ArrowFormat::Parquet;
  if (bytes.starts_with("ARROW1") || bytes.starts_with("FEA1")) return ArrowFormat::File;
  if (bytes.starts_with("\xFF\xFF\xFF\xFF")) return ArrowFormat::Stream;
  return std::nullopt;
}

void refuse_other_formats(std::string_view bytes, const std::string& file) {
  constexpr std::string_view kExport = "Export the rows as JSON Lines, CSV or Parquet";
  constexpr std::string_view kUnpack = "Unpack it, or compress it with gzip";
  struct Format {
    std::string_view start, name, fix;
  };
  constexpr std::array kFormats = {
      Format{"PK\x03\x04", "an Excel or OpenDocument workbook, or a zip archive",
             "Save the sheet as CSV UTF-8, or unzip it"},
      Format{"\xD0\xCF\x11\xE0", "an Excel workbook", "Save the sheet as CSV UTF-8"},
      Format{"\x28\xB5\x2F\xFD", "compressed with zstd", kUnpack},
      Format{"\xFD\x37zXZ", "compressed with xz", kUnpack},
      Format{"BZh91AY", "compressed with bzip2", kUnpack},
      Format{"\x80\x04\x95", "a Python pickle", kExport},
      Format{"\x80\x05\x95", "a Python pickle", kExport},
      Format{"\x89HDF", "HDF5", kExport},
      Format{"SQLite format 3", "an SQLite database", kExport},
      Format{"version https://git-lfs", "a Git LFS pointer, not the data", "Run `git lfs pull`"},
      Format{"<!DOCTYPE html", "a web page", "Download the raw file"},
      Format{"<!doctype html", "a web page", "Download the raw file"}};
  for (const auto& [start, name, fix] : kFormats) {
    if (bytes.starts_with(start)) throw InputError("{}: this is {}. {}.", file, name, fix);
  }
}

// The most that a file may decompress to. Reading holds two copies of the text, and then its tokens too.
int64_t decompression_limit() {
  int64_t bytes = available_memory();
  for (const auto resource : {RLIMIT_DATA, RLIMIT_AS}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) == 0) bytes = static_cast<int64_t>(std::min<rlim_t>(bytes, limit.rlim_cur));
  }
  return bytes / 4;
}

// A CSV header or title may start with a bracket too, so the next character is checked as well.
bool looks_like_json(std::string_view text) {
  text = trim(text);
  if (text.empty()) return false;
  const std::string_view after = trim(text.substr(1));
  const std::string_view may_follow = text[0] == '{' ? "\"'}" : "{[]\"";
  return (text[0] == '{' || text[0] == '[') && (after.empty() || may_follow.find(after[0]) != std::string_view::npos);
}

// If any LF stands alone, the file's line ends are LF already, so a CR in its cells is data.
void unify_line_ends(std::string& text) {
  const size_t first = text.find('\n');
  for (size_t at = first; at != std::string::npos; at = text.find('\n', at + 1)) {
    if (at == 0 || text[at - 1] != '\r') return;
  }
  replace_all(text, first == std::string::npos ? "\r" : "\r\n", "\n");
}

}  // namespace

std::string format_of(const fs::path& file) {
  fs::path name = ascii_lower(file.filename().string());
  if (name.extension() == ".gz") name.replace_extension();
  return name.extension().string();
}

void refuse_too_large(const std::string& file, int64_t limit) {
  throw InputError(
      "{}: the file decompresses to more than {}, too much for the memory that is free. Split it into shards.", file,
      format_bytes(limit));
}

void read_rows(std::string bytes, const std::string& file, Table& table, Notices& notices,
               const std::optional<std::string>& encoding) {
  if (bytes.starts_with("\x1F\x8B")) bytes = gunzip(bytes, file, decompression_limit());
  if (const auto format = arrow_format(bytes))
    return read_arrow_rows(bytes, *format, file, decompression_limit(), table);
  refuse_other_formats(bytes, file);
  const std::string text = decode_text(std::move(bytes), file, encoding);
  if (text.starts_with("```")) throw InputError("{}, line 1: a Markdown fence. Remove the ``` lines.", file);
  const std::string extension = format_of(file);
  const bool named_json = extension == ".json" || extension == ".jsonl" || extension == ".ndjson";
  if (named_json || looks_like_json(text)) return read_json_rows(text, file, table);
  read_delimited(text, file, table, notices);
}

void read_rows_from(const fs::path& path, const std::string& file, Table& table, Notices& notices,
                    const std::optional<std::string>& encoding) {
  const MappedFile mapped(path);
  const std::optional<ArrowFormat> format = arrow_format(mapped.bytes());
  if (!format) return read_rows(read_file(path), file, table, notices, encoding);
  read_arrow_rows(mapped.bytes(), *format, file, decompression_limit(), table,
                  [&] { MappedFile::release(mapped.bytes()); });
}

std::string gunzip(std::string_view bytes, const std::string& file, int64_t limit) {
  constexpr int kGzipHeader = 16;
  z_stream stream{};
  if (inflateInit2(&stream, kGzipHeader + MAX_WBITS) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_stream*)> closer(&stream, inflateEnd);
  std::string content;
  std::array<Bytef, 1 << 16> block{};
  while (true) {
    const size_t offered = std::min(bytes.size(), block.size());
    stream.next_in = reinterpret_cast<const Bytef*>(bytes.data());
    stream.avail_in = offered;
    stream.next_out = block.data();
    stream.avail_out = block.size();
    const int status = inflate(&stream, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END) {
      throw InputError("{}: the gzip data is damaged ({}). Fetch the file again.", file,
                       stream.msg != nullptr ? stream.msg : "it ends early");
    }
    bytes.remove_prefix(offered - stream.avail_in);
    content.append(reinterpret_cast<const char*>(block.data()), block.size() - stream.avail_out);
    if (std::ssize(content) > limit) refuse_too_large(file, limit);
    if (status != Z_STREAM_END) continue;
    if (bytes.find_first_not_of('\0') == std::string_view::npos) return content;
    inflateReset(&stream);  // files joined with cat
  }
}

std::string decode_text(std::string bytes, std::string_view file, const std::optional<std::string>& encoding) {
  Decoded decoded = decode_charset(std::move(bytes), encoding);
  if (!decoded.problem.empty()) {
    throw InputError(
        "{}, line {}: {}. Save the file as UTF-8, or name its character set, as in --set "
        "preprocessing.encoding=CP1250.",
        file, decoded.line, decoded.problem);
  }
  unify_line_ends(decoded.text);
  return std::move(decoded.text);
}

}  // namespace finetune
