#pragma once

#include <cstdint>
#include <string>

namespace finetune {

struct Decoded {
  std::string text;     // UTF-8, without a byte-order mark
  std::string problem;  // why there is no text, with the fix
  std::string warning;  // that the encoding is a guess
  int64_t line = 0;     // of either
};

// A text file as editors and spreadsheets save it: in UTF-8, UTF-16, UTF-32 or Windows-1252.
Decoded decode_charset(std::string bytes);

}  // namespace finetune
