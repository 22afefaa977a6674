#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace finetune {

// The text with control characters, but for newline and tab, written as \xNN, so that it cannot drive a terminal.
std::string printable(std::string_view text);

// The longest start of the text, within `bytes`, that does not split a character.
std::string_view utf8_prefix(std::string_view text, size_t bytes);

std::string_view trim(std::string_view text);
std::string ascii_lower(std::string_view text);
void replace_all(std::string& text, std::string_view from, std::string_view to);
std::vector<std::string> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& parts, std::string_view separator = ", ");

// Quoted if need be, so that a shell reads the text as one word.
std::string shell_word(std::string text);

// The candidate that a mistyped word most likely meant, if any is close.
std::optional<std::string> nearest(std::string_view word, const std::vector<std::string>& candidates);

std::string format_bytes(int64_t bytes);      // "1.5 GiB"
std::string format_duration(double seconds);  // "1:02:03", or "2:03" under an hour

// An environment variable; empty counts as unset.
std::optional<std::string> environment(const char* name);

}  // namespace finetune
