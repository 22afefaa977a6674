#include "base/charset.h"

#include <fmt/format.h>
#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>

#include "base/unicode.h"

namespace finetune {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kByteOrderMark = "\uFEFF";

struct Census {
  size_t characters = 0;  // of more than one byte
  size_t bad_bytes = 0;
  size_t longest_bad_run = 0;
};

Census take_census(std::string_view text) {
  Census census;
  size_t run = 0;
  for (size_t at = 0; at < text.size();) {
    const auto [code, size, valid] = unicode::first(text.substr(at));
    if (valid && size > 1) ++census.characters;
    census.bad_bytes += valid ? 0 : size;
    run = valid ? 0 : run + size;
    census.longest_bad_run = std::max(census.longest_bad_run, run);
    at += size;
  }
  return census;
}

int64_t line_at(std::string_view text, size_t offset) { return 1 + std::ranges::count(text.substr(0, offset), '\n'); }

Decoded refusal(int64_t line, std::string_view cause) {
  return {.problem = fmt::format("{}. Save the file as text in UTF-8.", cause), .line = line};
}

Decoded convert(std::string& bytes, const char* encoding) {
  iconv_t opened = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(opened) == -1)
    return refusal(1, fmt::format("this system cannot convert {}", encoding));
  const std::unique_ptr<void, int (*)(iconv_t)> converter(opened, iconv_close);
  std::string text;
  std::array<char, 1 << 16> block{};
  char* input = bytes.data();
  for (size_t left = bytes.size(); left > 0;) {
    char* output = block.data();
    size_t room = block.size();
    const bool failed = iconv(converter.get(), &input, &left, &output, &room) == SIZE_MAX && errno != E2BIG;
    text.append(block.data(), output);
    if (failed)
      return refusal(line_at(text, text.size()), fmt::format("the text is neither UTF-8 nor valid {}", encoding));
  }
  return {std::move(text)};
}

// By the byte-order mark, or else by the zero bytes of a first character that is ASCII.
const char* wide_encoding(std::string_view bytes) {
  if (bytes.size() < 2) return nullptr;
  if (bytes.starts_with("\xFF\xFE\0\0"sv) || bytes.substr(1, 3) == "\0\0\0"sv) return "UTF-32LE";
  if (bytes.starts_with("\0\0\xFE\xFF"sv) || bytes.starts_with("\0\0\0"sv)) return "UTF-32BE";
  if (bytes.starts_with("\xFF\xFE") || (bytes[0] != 0 && bytes[1] == 0)) return "UTF-16LE";
  if (bytes.starts_with("\xFE\xFF") || (bytes[0] == 0 && bytes[1] != 0)) return "UTF-16BE";
  return nullptr;
}

Decoded to_utf8(std::string& bytes) {
  if (const char* encoding = wide_encoding(bytes)) return convert(bytes, encoding);
  const size_t first_bad = unicode::valid_bytes(bytes);
  if (first_bad == bytes.size()) return {std::move(bytes)};
  const Census census = take_census(bytes);
  // Western text has its accents among ASCII letters, and they seldom pair up as UTF-8. Anything else is damaged
  // UTF-8 or another script's code page, which a guess would garble.
  const int64_t line = line_at(bytes, first_bad);
  if (census.characters * 20 > census.bad_bytes || census.longest_bad_run > 4 || bytes.starts_with(kByteOrderMark)) {
    return refusal(line, fmt::format("byte 0x{:02X} is not UTF-8, and the file does not look like Windows-1252",
                                     static_cast<uint8_t>(bytes[first_bad])));
  }
  Decoded decoded = convert(bytes, "WINDOWS-1252");
  if (!decoded.problem.empty()) return decoded;
  decoded.warning =
      "not UTF-8, so the file is read as Windows-1252. If `finetune preview` shows wrong letters, save it as UTF-8.";
  decoded.line = line;
  return decoded;
}

}  // namespace

Decoded decode_charset(std::string bytes) {
  Decoded decoded = to_utf8(bytes);
  std::string& text = decoded.text;
  size_t start = 0;
  while (std::string_view(text).substr(start).starts_with(kByteOrderMark)) start += kByteOrderMark.size();
  text.erase(0, start);
  const size_t zero = text.find('\0');
  if (zero == std::string::npos) return decoded;
  return refusal(line_at(text, zero), "a zero byte, so this is not a text file, or it is damaged");
}

}  // namespace finetune
