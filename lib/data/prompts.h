#pragma once

#include "data/encoder.h"

namespace finetune {

using TokenIds = std::vector<int32_t>;

// An example cut before its last answer.
struct Question {
  TokenIds prompt;
  TokenIds answer;
};

Question question_of(const Example& example);

// Makes prompts as training made the starts of its rows, and says where answers end.
class Prompter {
 public:
  Prompter(const Config& config, const ModelText& model) : recipe_(config, model) {}

  const Tokenizer& tokenizer() const { return recipe_.tokenizer(); }
  int64_t context() const { return recipe_.context(); }

  // One for every row of the config's data, in file order. The rows need no answers.
  std::vector<TokenIds> read_files() const;
  // The text is the user's turn, or else the input column; a template's other columns are empty.
  TokenIds from_text(std::string_view text) const;

  // Every end-of-sequence token that the model's files name, and the one that training put after each answer.
  TokenIds stop_ids() const;
  // Without special tokens, and with U+FFFD for broken characters.
  std::string decode(std::span<const int32_t> ids) const;

 private:
  std::vector<TokenIds> encode(Table& table) const;

  Recipe recipe_;
};

}  // namespace finetune
