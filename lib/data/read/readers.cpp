#include "data/read/readers.h"

#include <sys/resource.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <memory>

#include "base/error.h"
#include "base/resources.h"
#include "base/strings.h"
#include "data/read/encoding.h"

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

// Text is held twice over while it is read, and its tokens come on top.
int64_t expansion_limit() {
  int64_t bytes = available_memory();
  for (const auto resource : {RLIMIT_DATA, RLIMIT_AS}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) == 0) bytes = static_cast<int64_t>(std::min<rlim_t>(bytes, limit.rlim_cur));
  }
  return bytes / 4;
}

// A header or a title may start with a bracket too, but not go on as JSON does.
bool looks_like_json(std::string_view text) {
  text = trim(text);
  if (text.empty()) return false;
  const std::string_view after = trim(text.substr(1));
  const std::string_view may_follow = text[0] == '{' ? "\"'}" : "{[]\"";
  return (text[0] == '{' || text[0] == '[') && (after.empty() || may_follow.find(after[0]) != std::string_view::npos);
}

bool is_named_json(const std::string& file) {
  const std::string format = format_of(file);
  return format == ".json" || format == ".jsonl" || format == ".ndjson";
}

}  // namespace

std::string format_of(const fs::path& file) {
  fs::path name = ascii_lower(file.filename().string());
  if (name.extension() == ".gz") name.replace_extension();
  return name.extension().string();
}

void refuse_expansion(const std::string& file, int64_t limit) {
  throw InputError("{}: it expands to more than {}, too much for the memory that is free. Split it into shards.", file,
                   format_bytes(limit));
}

void read_rows(std::string bytes, const std::string& file, Table& table, Notices& notices,
               const std::optional<std::string>& encoding) {
  if (bytes.starts_with("\x1F\x8B")) bytes = gunzip(bytes, file, expansion_limit());
  if (const auto format = arrow_format(bytes)) {
    read_arrow_rows(bytes, *format, file, expansion_limit(), table);
    return;
  }
  refuse_other_formats(bytes, file);
  const std::string text = decode_text(std::move(bytes), file, encoding);
  if (text.starts_with("```")) throw InputError("{}, line 1: a Markdown fence. Remove the ``` lines.", file);
  if (looks_like_json(text) || is_named_json(file)) {
    read_json_rows(text, file, table);
  } else {
    read_delimited(text, file, table, notices);
  }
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
    if (std::ssize(content) > limit) refuse_expansion(file, limit);
    if (status != Z_STREAM_END) continue;
    if (bytes.find_first_not_of('\0') == std::string_view::npos) return content;
    inflateReset(&stream);  // files joined with cat
  }
}

}  // namespace finetune
