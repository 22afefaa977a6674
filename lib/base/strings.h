#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace finetune {

// A range of bytes or of tokens. `end` is excluded.
struct Span {
  size_t begin = 0;
  size_t end = 0;

  std::string_view of(std::string_view text) const { return text.substr(begin, end - begin); }
};

// Writes control characters other than newline and tab as \xNN, so that the text cannot drive a terminal.
std::string printable(std::string_view text);

// The longest prefix of at most `bytes` that does not split a character.
std::string_view utf8_prefix(std::string_view text, size_t bytes);
// The shortest suffix of at least `bytes` that does not.
inline std::string_view utf8_suffix(std::string_view text, size_t bytes) {
  return text.substr(utf8_prefix(text, text.size() > bytes ? text.size() - bytes : 0).size());
}

std::string_view trim(std::string_view text);
std::string ascii_lower(std::string_view text);
void replace_all(std::string& text, std::string_view from, std::string_view to);
std::vector<std::string> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& parts, std::string_view separator = ", ");

// The number that the whole text spells, if any. An integer may be given a base.
template <typename Number, typename... Base>
std::optional<Number> spelled_number(std::string_view text, Base... base) {
  Number number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number, base...);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

// Quoted if need be, so that a shell reads the text as one word.
std::string shell_word(std::string text);

// The candidate that a mistyped word most likely meant, if any is close.
std::optional<std::string> nearest(std::string_view word, const std::vector<std::string>& candidates);

std::string format_bytes(int64_t bytes);      // "1.5 GiB"
std::string format_duration(double seconds);  // "1:02:03", or "2:03" under an hour

// An environment variable; empty counts as unset.
std::optional<std::string> environment(const char* name);

}  // namespace finetune
