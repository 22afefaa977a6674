#pragma once

#include "text/tokenizer.h"

namespace finetune {

inline bool starts_character(char byte) { return (byte & 0xC0) != 0x80; }

// Turns tokens into text as they come, in linear time. Each piece is decoded behind the piece before it, so the pieces
// join into what decoding all the tokens at once would give.
class Detokeniser {
 public:
  // The text continues that of the tokens `before`.
  Detokeniser(const Tokenizer& tokenizer, std::vector<int32_t> before)
      : tokenizer_(&tokenizer), before_(std::move(before)) {}

  void add(int32_t token);
  // Whether no later token can change the text of those that wait.
  bool is_settled() const { return !in_fallback_ && ends_whole(); }
  // Whether those that wait could complete that text.
  bool may_end_with(std::string_view text) const { return bytes_.ends_with(text.back()) && ends_whole(); }
  // The text of those that wait, with U+FFFD for broken characters.
  std::string take();

 private:
  bool ends_whole() const;

  const Tokenizer* tokenizer_;
  std::vector<int32_t> before_;
  std::vector<int32_t> waiting_;
  std::string bytes_;  // of those
  bool in_fallback_ = false;
};

}  // namespace finetune
