#pragma once

#include <memory>

#include "base/strings.h"

struct re_pattern_buffer;

namespace finetune {

// A regular expression, run by Oniguruma with a limit on backtracking. Safe to use from many threads at once.
class Regex {
 public:
  // A user's expression, as Python's `re` reads it. Malformed or ambiguous syntax is a ConfigError, and so is too much
  // backtracking.
  // The constructor is for matches_whole. `prefix` is matched first, and is left out of messages.
  explicit Regex(const std::string& source, std::string_view prefix = "");
  static Regex for_searching(const std::string& source);
  bool matches_whole(std::string_view text) const { return matches(text); }
  bool is_found_in(std::string_view text) const { return matches(text); }

  // An expression of tokenizer.json, in Oniguruma's own syntax. Failures are InputErrors.
  static Regex for_tokenizer(const std::string& source);
  // The matches from left to right, without overlaps. An empty text has none. The text must be valid UTF-8.
  std::vector<Span> find_all(std::string_view text) const;

 private:
  enum class Use { Whole, Search, Tokenizer };

  Regex(Use use, std::string source, std::string_view compiled);
  bool matches(std::string_view text) const;

  std::string source_;
  size_t max_steps_;
  std::shared_ptr<re_pattern_buffer> code_;
};

}  // namespace finetune
