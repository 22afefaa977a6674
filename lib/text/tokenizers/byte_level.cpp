#include "text/tokenizers/byte_level.h"

#include <fmt/format.h>

#include <array>
#include <charconv>

#include "base/unicode.h"

namespace finetune::tokenizers {
namespace {

// Visible Latin-1 characters stand for themselves; the other 68 bytes take U+0100 onwards.
constexpr auto kCodeOfByte = [] {
  std::array<char32_t, 256> codes{};
  char32_t spare = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173);
    codes[byte] = visible ? byte : spare++;
  }
  return codes;
}();

constexpr auto kByteOfCode = [] {
  std::array<int, 256 + 68> bytes{};
  bytes.fill(-1);
  for (int byte = 0; byte < 256; ++byte) bytes[kCodeOfByte[byte]] = byte;
  return bytes;
}();

}  // namespace

void append_byte_level(std::string& spelled, std::string_view bytes) {
  for (const char byte : bytes) {
    const char32_t code = kCodeOfByte[static_cast<uint8_t>(byte)];
    if (code >= 0x80) spelled += static_cast<char>(0xC0 | code >> 6);
    spelled += static_cast<char>(code >= 0x80 ? 0x80 | (code & 0x3F) : code);
  }
}

std::optional<std::string> read_byte_level(std::string_view spelled) {
  std::string bytes;
  while (!spelled.empty()) {
    const unicode::Character next = unicode::first(spelled);
    if (next.code >= kByteOfCode.size() || kByteOfCode[next.code] < 0) return std::nullopt;
    bytes += static_cast<char>(kByteOfCode[next.code]);
    spelled.remove_prefix(next.size);
  }
  return bytes;
}

std::string fallback_token(uint8_t byte) { return fmt::format("<0x{:02X}>", byte); }

std::optional<char> read_fallback_token(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace finetune::tokenizers
