#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

struct pcre2_real_code_8;

namespace finetune::tokenizers {

// What a step searches for. Texts must be valid UTF-8.
class Pattern {
 public:
  static Pattern literal(std::string text);
  // In Oniguruma's syntax. What PCRE2 would read otherwise is rewritten, or refused with an InputError.
  static Pattern regex(std::string_view source);

  // Left to right, without overlaps.
  std::vector<Span> matches(std::string_view text) const;
  std::string replace(std::string_view text, std::string_view replacement) const;

 private:
  std::vector<Span> regex_matches(std::string_view text) const;

  std::string source_;
  std::shared_ptr<pcre2_real_code_8> code_;  // null for a literal
};

}  // namespace finetune::tokenizers
