#include "hub/names.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/strings.h"

namespace finetune::hub {
namespace {

bool is_plain(char letter) {
  return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') || (letter >= '0' && letter <= '9') ||
         letter == '-' || letter == '.' || letter == '_';
}

bool is_word(std::string_view text, size_t longest) {
  return !text.empty() && text.size() <= longest && text[0] != '.' && std::ranges::all_of(text, is_plain);
}

}  // namespace

bool is_repo_id(std::string_view text) {
  const auto parts = split(text, '/');
  return parts.size() <= 2 && text.find("--") == std::string_view::npos && text.find("..") == std::string_view::npos &&
         std::ranges::all_of(parts, [](const std::string& part) { return is_word(part, 96); });
}

bool is_hexadecimal(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool is_commit(std::string_view text) { return is_hexadecimal(text, 40); }

bool is_etag(std::string_view text) { return is_word(text, 128); }

bool stays_inside(std::string_view path) {
  return std::ranges::none_of(path, [](unsigned char letter) { return letter < ' '; }) &&
         std::ranges::none_of(split(path, '/'), [](const std::string& part) {
           return part.empty() || part == "." || part == ".." || part.size() > 255;
         });
}

std::string url_encode(std::string_view text, std::string_view kept) {
  std::string result;
  for (const char letter : text) {
    if (is_plain(letter) || letter == '~' || kept.find(letter) != std::string_view::npos) {
      result += letter;
    } else {
      result += fmt::format("%{:02X}", static_cast<unsigned char>(letter));
    }
  }
  return result;
}

}  // namespace finetune::hub
