#pragma once

#include "data/encode/prompts.h"
#include "options.h"

namespace finetune {

// Turns the text given to `predict` into prompts, with any --system, --tools and --image. For a chat run, keeps the
// history.
class Dialogue {
 public:
  Dialogue(const Options& options, const Prompter& prompter);

  const Prompter& prompter() const { return prompter_; }
  bool has_history() const { return has_history_; }
  // A prompt without the history.
  TokenIds alone(const std::string& text) const;
  // A prompt after the history, whose oldest exchanges are dropped until it fits. Nothing if the line needs no answer.
  std::optional<TokenIds> go_on(const std::string& line, int64_t longest_prompt);
  void add_answer(const std::string& text);

 private:
  TokenIds encode(const OrderedJson& turns) const;

  const Prompter& prompter_;
  bool has_history_;
  ChatCells settings_;
  OrderedJson turns_ = OrderedJson::array();
};

// Checks that `predict`'s flags fill every column of the prompt. --column fills the named columns, and --prompt or a
// line of input fills the one remaining column. Anything else is a ConfigError.
class GivenColumns {
 public:
  GivenColumns(const Options& options, const Prompter& prompter);

  // With --column: one prompt, or one for each --prompt.
  std::vector<TokenIds> prompts() const;

 private:
  const Options& options_;
  const Prompter& prompter_;
  std::vector<std::string> left_;
};

}  // namespace finetune
