// Any bytes as a data file: encodings, gzip, delimited text and JSON rows.

#include "base/error.h"
#include "base/unicode.h"
#include "data/read/readers.h"

using namespace finetune;

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  log::set_level(log::Level::Error);
  Table table({{"q"}, {"a"}, {"m", true}});
  Notices notices;
  try {
    read_rows({data, size}, "file", table, notices);
    table.require("q", "the fuzzer");
  } catch (const InputError& error) {
    ensure(std::string_view(error.what()).starts_with("file"), "an error names the file");
  }
  for (int64_t row = 0; row < table.size(); ++row) {
    const std::string_view text = table.at(row, 0).text;
    ensure(unicode::valid_bytes(text) == text.size(), "cells are UTF-8");
  }
  return 0;
}
