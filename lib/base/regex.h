#pragma once

#include <memory>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace finetune {

// A user's regular expression, in Python's syntax. A malformed one, or one that takes too many steps, is a ConfigError.
class Regex {
 public:
  // `prefix` is an expression of the program's own that comes first, and is left out of messages.
  explicit Regex(std::string source, std::string_view prefix = "");

  bool matches_whole(std::string_view text) const;

 private:
  std::string source_;
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace finetune
