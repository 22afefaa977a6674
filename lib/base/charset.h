#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace finetune {

struct Decoded {
  std::string text;     // UTF-8, without a byte-order mark
  std::string problem;  // why there is no text; the caller adds the fix
  int64_t line = 0;     // of the problem
};

// Whether iconv knows the name.
bool is_charset(const std::string& name);

// Text is what its byte-order mark says, or else UTF-8, or else in `encoding`.
Decoded decode_charset(std::string bytes, const std::optional<std::string>& encoding = {});

}  // namespace finetune
