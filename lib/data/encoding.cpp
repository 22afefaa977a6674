#include "data/encoding.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>

#include "base/error.h"
#include "text/unicode.h"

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

std::string convert(std::string& bytes, const char* encoding, std::string_view file) {
  iconv_t opened = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(opened) == -1) {
    throw InputError("{}: this system cannot convert {}. Save the file as UTF-8.", file, encoding);
  }
  const std::unique_ptr<void, int (*)(iconv_t)> converter(opened, iconv_close);
  std::string text;
  std::array<char, 1 << 16> block{};
  char* input = bytes.data();
  for (size_t left = bytes.size(); left > 0;) {
    char* output = block.data();
    size_t room = block.size();
    const bool failed = iconv(converter.get(), &input, &left, &output, &room) == SIZE_MAX && errno != E2BIG;
    text.append(block.data(), output);
    if (failed) {
      throw InputError("{}, line {}: the text is neither UTF-8 nor valid {}. Save the file as UTF-8.", file,
                       line_at(text, text.size()), encoding);
    }
  }
  return text;
}

// By the byte-order mark, or else by the zero half of a first character that is ASCII.
const char* wide_encoding(std::string_view bytes) {
  if (bytes.starts_with("\xFF\xFE\0\0"sv)) return "UTF-32LE";
  if (bytes.starts_with("\0\0\xFE\xFF"sv)) return "UTF-32BE";
  if (bytes.size() < 2) return nullptr;
  if (bytes.starts_with("\xFF\xFE") || (bytes[0] != 0 && bytes[1] == 0)) return "UTF-16LE";
  if (bytes.starts_with("\xFE\xFF") || (bytes[0] == 0 && bytes[1] != 0)) return "UTF-16BE";
  return nullptr;
}

std::string to_utf8(std::string bytes, std::string_view file, Notices& notices) {
  if (const char* encoding = wide_encoding(bytes)) return convert(bytes, encoding, file);
  const size_t first_bad = unicode::valid_bytes(bytes);
  if (first_bad == bytes.size()) return bytes;
  const Census census = take_census(bytes);
  // Western text has its accents among ASCII letters, and they seldom pair up as UTF-8. Anything else is damaged
  // UTF-8 or another script's code page, which a guess would garble.
  const int64_t line = line_at(bytes, first_bad);
  if (census.characters * 20 > census.bad_bytes || census.longest_bad_run > 4 || bytes.starts_with(kByteOrderMark)) {
    throw InputError(
        "{}, line {}: byte 0x{:02X} is not UTF-8, and the file does not look like Windows-1252. "
        "Save it as UTF-8.",
        file, line, static_cast<uint8_t>(bytes[first_bad]));
  }
  std::string text = convert(bytes, "WINDOWS-1252", file);
  notices.warn(
      "{}, line {}: not UTF-8, so the file is read as Windows-1252. If `finetune preview` shows wrong "
      "letters, save it as UTF-8.",
      file, line);
  return text;
}

// A file with LF anywhere on its own has not been converted, so a CR in its cells is data.
void unify_line_ends(std::string& text) {
  const size_t first = text.find('\n');
  for (size_t at = first; at != std::string::npos; at = text.find('\n', at + 1)) {
    if (at == 0 || text[at - 1] != '\r') return;
  }
  replace_all(text, first == std::string::npos ? "\r" : "\r\n", "\n");
}

}  // namespace

std::string decode_text(std::string bytes, std::string_view file, Notices& notices) {
  std::string text = to_utf8(std::move(bytes), file, notices);
  size_t start = 0;
  while (std::string_view(text).substr(start).starts_with(kByteOrderMark)) start += kByteOrderMark.size();
  text.erase(0, start);
  if (const size_t zero = text.find('\0'); zero != std::string::npos) {
    throw InputError("{}, line {}: a zero byte, so this is not a text file, or it is damaged. Export the data again.",
                     file, line_at(text, zero));
  }
  unify_line_ends(text);
  return text;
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

void replace_all(std::string& text, std::string_view from, std::string_view to) {
  std::string result;
  size_t done = 0;
  for (size_t at = 0; (at = text.find(from, done)) != std::string::npos; done = at + from.size()) {
    result.append(text, done, at - done).append(to);
  }
  if (done > 0) text = std::move(result.append(text, done));
}

}  // namespace finetune
