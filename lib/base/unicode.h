#pragma once

#include <string>
#include <string_view>

// UTF-8, with Unicode's character properties.
namespace finetune::unicode {

constexpr char32_t kReplacement = 0xFFFD;

struct Character {
  char32_t code;  // kReplacement for broken bytes
  size_t size;    // in bytes, at least 1
  bool valid;
};

// Of a text that is not empty.
Character first(std::string_view text);
Character last(std::string_view text);

void append(std::string& text, char32_t code);
size_t length(std::string_view text);

// The offset of the first broken byte, or the text's size.
size_t valid_bytes(std::string_view text);
// With kReplacement for each broken sequence.
std::string repaired(std::string_view text);

bool is_white_space(char32_t code);
bool is_word(char32_t code);  // \w of Unicode's regular expressions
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
