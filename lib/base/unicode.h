#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace finetune::unicode {

// UTF-8, with Unicode's character properties.

constexpr char32_t kReplacement = 0xFFFD;

struct Character {
  char32_t code;  // kReplacement for broken bytes
  size_t size;    // in bytes, at least 1
  bool valid;
};

// The text must not be empty.
Character first(std::string_view text);
Character last(std::string_view text);

void append(std::string& text, char32_t code);
size_t length(std::string_view text);
std::u32string codes_of(std::string_view text);

// The offset of the first broken byte, or the text's size.
size_t valid_bytes(std::string_view text);
// Replaces each broken sequence by kReplacement.
std::string repaired(std::string_view text);

bool is_white_space(char32_t code);
bool is_word(char32_t code);         // \w of Unicode's regular expressions
bool is_python_word(char32_t code);  // \w of Python's: a letter, a number or _
bool is_printable(char32_t code);
char32_t to_upper(char32_t code);
char32_t to_lower(char32_t code);

template <typename Predicate>
std::string_view strip_left(std::string_view text, const Predicate& strips) {
  while (!text.empty() && strips(first(text).code)) text.remove_prefix(first(text).size);
  return text;
}

template <typename Predicate>
std::string_view strip_right(std::string_view text, const Predicate& strips) {
  while (!text.empty() && strips(last(text).code)) text.remove_suffix(last(text).size);
  return text;
}

struct NormalForm {
  bool composed;
  bool compatible;
};

std::string normalize(std::string_view text, NormalForm form);

}  // namespace finetune::unicode

namespace finetune {

struct Decoded {
  std::string text;     // UTF-8, without a byte-order mark
  std::string problem;  // why there is no text; the caller adds the fix
  int64_t line = 0;     // of the problem
};

// Whether iconv knows the name.
bool is_charset(const std::string& name);

// Converts to UTF-8. A byte-order mark decides the encoding; else valid UTF-8 is kept; else `encoding` applies.
Decoded decode_charset(std::string bytes, const std::optional<std::string>& encoding = {});

}  // namespace finetune
