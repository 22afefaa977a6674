#include "base/unicode.h"

#include <fmt/format.h>
#include <iconv.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <vector>

#include "base/error.h"

namespace finetune::unicode {
namespace {

bool is_ascii(char byte) { return static_cast<uint8_t>(byte) < 0x80; }
bool is_continuation(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }
bool within(char32_t code, char32_t low, char32_t high) { return low <= code && code <= high; }
utf8proc_category_t category(char32_t code) { return utf8proc_category(static_cast<int32_t>(code)); }
int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

// utf8proc's own ordering of marks takes quadratic time on a long run of marks.
std::vector<int32_t> decompose(std::string_view text, utf8proc_option_t options) {
  std::vector<int32_t> codes;
  codes.reserve(text.size());
  for (const char32_t code : codes_of(text)) {
    std::array<int32_t, 32> parts{};  // the longest decomposition has 18
    const auto count =
        utf8proc_decompose_char(static_cast<int32_t>(code), parts.data(), parts.size(), options, nullptr);
    ensure(count >= 0 && count <= std::ssize(parts), "a character decomposes");
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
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

std::u32string codes_of(std::string_view text) {
  std::u32string codes;
  for (; !text.empty(); text.remove_prefix(first(text).size)) codes += first(text).code;
  return codes;
}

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

bool is_python_word(char32_t code) {
  return code == '_' || within(category(code), UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO) ||
         within(category(code), UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO);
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

namespace finetune {
namespace {

using namespace std::string_view_literals;
using Converter = std::unique_ptr<void, int (*)(iconv_t)>;

constexpr std::string_view kByteOrderMark = "\uFEFF";

// Null if iconv does not know the name.
Converter converter_from(const std::string& encoding) {
  iconv_t opened = iconv_open("UTF-8", encoding.c_str());
  return {reinterpret_cast<intptr_t>(opened) == -1 ? nullptr : opened, iconv_close};
}

Decoded refusal(std::string_view text_before, std::string cause) {
  return {.problem = std::move(cause), .line = 1 + std::ranges::count(text_before, '\n')};
}

Decoded convert(std::string& bytes, const std::string& encoding) {
  const Converter converter = converter_from(encoding);
  if (!converter) return refusal("", "this system cannot convert " + encoding);
  std::string text;
  std::array<char, 1 << 16> block{};
  char* input = bytes.data();
  size_t left = bytes.size();
  // A last round with no input flushes the letter that some converters hold back for an accent.
  for (bool last = false; !last;) {
    last = left == 0;
    char* output = block.data();
    size_t free_bytes = block.size();
    const size_t result = iconv(converter.get(), last ? nullptr : &input, &left, &output, &free_bytes);
    const bool failed = result == SIZE_MAX && errno != E2BIG;
    text.append(block.data(), output);
    if (failed) return refusal(text, "the text is not valid " + encoding);
  }
  return {std::move(text)};
}

Decoded to_utf8(std::string& bytes, const std::optional<std::string>& encoding) {
  if (bytes.starts_with("\xFF\xFE\0\0"sv) || bytes.starts_with("\0\0\xFE\xFF"sv)) return convert(bytes, "UTF-32");
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) return convert(bytes, "UTF-16");
  const size_t valid = unicode::valid_bytes(bytes);
  // One `encoding` applies to all of a run's files, and later to `evaluate`'s, so UTF-8 files must pass unchanged.
  // Only multi-byte characters prove UTF-8: text in UTF-16 or ISO-2022 may have no byte above 0x7F.
  const auto shows_utf8 = [&] {
    return bytes.starts_with(kByteOrderMark) || (valid == bytes.size() && unicode::length(bytes) < valid);
  };
  if (encoding && !shows_utf8()) return convert(bytes, *encoding);
  if (valid == bytes.size()) return {std::move(bytes)};
  return refusal({bytes.data(), valid}, fmt::format("byte 0x{:02X} is not UTF-8", static_cast<uint8_t>(bytes[valid])));
}

}  // namespace

// After a slash, a name may tell iconv to drop or replace what it cannot convert.
bool is_charset(const std::string& name) { return name.find('/') == std::string::npos && converter_from(name); }

Decoded decode_charset(std::string bytes, const std::optional<std::string>& encoding) {
  Decoded decoded = to_utf8(bytes, encoding);
  std::string& text = decoded.text;
  size_t start = 0;
  while (std::string_view(text).substr(start).starts_with(kByteOrderMark)) start += kByteOrderMark.size();
  text.erase(0, start);
  const size_t zero = text.find('\0');
  if (zero == std::string::npos) return decoded;
  return refusal({text.data(), zero}, "a zero byte, so the file is damaged, or is UTF-16 with no byte-order mark");
}

}  // namespace finetune
