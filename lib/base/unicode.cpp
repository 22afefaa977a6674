#include "base/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/error.h"

namespace finetune::unicode {
namespace {

bool is_ascii(char byte) { return static_cast<uint8_t>(byte) < 0x80; }
bool is_continuation(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }
bool within(char32_t code, char32_t low, char32_t high) { return low <= code && code <= high; }
utf8proc_category_t category(char32_t code) { return utf8proc_category(static_cast<int32_t>(code)); }
int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

// utf8proc's own ordering of marks takes quadratic time on a long run of them.
std::vector<int32_t> decompose(std::string_view text, utf8proc_option_t options) {
  std::vector<int32_t> codes;
  codes.reserve(text.size());
  while (!text.empty()) {
    const Character next = first(text);
    std::array<int32_t, 32> parts{};  // the longest decomposition has 18
    const auto count =
        utf8proc_decompose_char(static_cast<int32_t>(next.code), parts.data(), parts.size(), options, nullptr);
    ensure(count >= 0 && count <= std::ssize(parts), "a character decomposes");
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
    text.remove_prefix(next.size);
  }
  for (auto run = codes.begin(); run != codes.end();) {
    run = std::find_if(run, codes.end(), combining_class);
    const auto end = std::find_if_not(run, codes.end(), combining_class);
    std::stable_sort(run, end, [](int32_t a, int32_t b) { return combining_class(a) < combining_class(b); });
    run = end;
  }
  return codes;
}

}  // namespace

Character first(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {lead, 1, true};
  if (lead < 0xC2 || lead > 0xF4) return {kReplacement, 1, false};
  const size_t size = 2 + (lead >= 0xE0 ? 1 : 0) + (lead >= 0xF0 ? 1 : 0);
  char32_t code = lead & (0x7FU >> size);
  for (size_t i = 1; i < size; ++i) {
    if (i == text.size() || !is_continuation(text[i])) return {kReplacement, i, false};
    const auto byte = static_cast<uint8_t>(text[i]);
    const bool overlong = (lead == 0xE0 && byte < 0xA0) || (lead == 0xF0 && byte < 0x90);
    const bool no_character = (lead == 0xED && byte > 0x9F) || (lead == 0xF4 && byte > 0x8F);
    if (i == 1 && (overlong || no_character)) return {kReplacement, 1, false};
    code = code << 6 | (byte & 0x3FU);
  }
  return {code, size, true};
}

Character last(std::string_view text) {
  size_t size = 1;
  while (size < std::min<size_t>(text.size(), 4) && is_continuation(text[text.size() - size])) ++size;
  const Character found = first(text.substr(text.size() - size));
  return found.size == size ? found : Character{kReplacement, 1, false};
}

void append(std::string& text, char32_t code) {
  std::array<uint8_t, 4> bytes{};
  text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(static_cast<int32_t>(code), bytes.data()));
}

size_t length(std::string_view text) { return text.size() - std::ranges::count_if(text, is_continuation); }

size_t valid_bytes(std::string_view text) {
  size_t at = 0;
  while (at < text.size()) {
    const Character next = first(text.substr(at));
    if (!next.valid) break;
    at += next.size;
  }
  return at;
}

std::string repaired(std::string_view text) {
  std::string result;
  for (; !text.empty(); text.remove_prefix(first(text).size)) append(result, first(text).code);
  return result;
}

bool is_white_space(char32_t code) {
  return within(code, '\t', '\r') || code == 0x85 || within(category(code), UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_word(char32_t code) {
  const bool enclosed_letter = within(code, 0x24B6, 0x24E9) || within(code, 0x1F130, 0x1F149) ||
                               within(code, 0x1F150, 0x1F169) || within(code, 0x1F170, 0x1F189);
  const bool joiner = within(code, 0x200C, 0x200D);
  return within(category(code), UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) || category(code) == UTF8PROC_CATEGORY_PC ||
         enclosed_letter || joiner;
}

bool is_printable(char32_t code) {
  return code == ' ' || within(category(code), UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

char32_t to_upper(char32_t code) { return utf8proc_toupper(static_cast<int32_t>(code)); }
char32_t to_lower(char32_t code) { return utf8proc_tolower(static_cast<int32_t>(code)); }

std::string normalize(std::string_view text, NormalForm form) {
  if (std::ranges::all_of(text, is_ascii)) return std::string(text);
  const auto options =
      static_cast<utf8proc_option_t>(UTF8PROC_STABLE | (form.composed ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                                     (form.compatible ? UTF8PROC_COMPAT : 0));
  std::vector<int32_t> codes = decompose(text, options);
  codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));
  std::string result;
  result.reserve(text.size());
  for (const int32_t code : codes) append(result, code);
  return result;
}

}  // namespace finetune::unicode
