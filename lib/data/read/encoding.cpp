#include "data/read/encoding.h"

#include "base/charset.h"
#include "base/error.h"
#include "base/strings.h"
#include "base/unicode.h"

namespace finetune {
namespace {

// A file with LF anywhere on its own has not been converted, so a CR in its cells is data.
void unify_line_ends(std::string& text) {
  const size_t first = text.find('\n');
  for (size_t at = first; at != std::string::npos; at = text.find('\n', at + 1)) {
    if (at == 0 || text[at - 1] != '\r') return;
  }
  replace_all(text, first == std::string::npos ? "\r" : "\r\n", "\n");
}

}  // namespace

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

std::string lower_case(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const unicode::Character character = unicode::first(text);
    unicode::append(result, unicode::to_lower(character.code));
    text.remove_prefix(character.size);
  }
  return result;
}

}  // namespace finetune
