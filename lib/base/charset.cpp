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
    size_t room = block.size();
    const size_t result = iconv(converter.get(), last ? nullptr : &input, &left, &output, &room);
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
  // One setting serves all of a run's files, and later `evaluate`'s, so it must not garble those that are UTF-8.
  // Bytes below 0x80 prove nothing: UTF-16 and ISO-2022 may have no others.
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
