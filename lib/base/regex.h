#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace finetune {

// A user's regular expression, in Python's syntax. A malformed one, or one that takes too many steps, is a ConfigError.
class Regex {
 public:
  // `prefix` is an expression of the program's own that comes first, and is left out of messages.
  explicit Regex(const std::string& source, std::string_view prefix = "");

  // One for is_found_in, on any UTF-8 text.
  static Regex for_searching(const std::string& source);

  bool matches_whole(std::string_view text) const { return matches(text); }
  bool is_found_in(std::string_view text) const { return matches(text); }

 private:
  Regex(std::string source, const std::string& whole, uint32_t options, int steps);
  bool matches(std::string_view text) const;

  int steps_;
  std::string source_;
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace finetune
