#pragma once

#include "data/encode/prompts.h"
#include "options.h"

namespace finetune {

// Makes prompts of what is typed to `predict`, with any --system and --tools. On a chat run it keeps the history.
class Dialogue {
 public:
  Dialogue(const Options& options, const Prompter& prompter);

  bool has_history() const { return has_history_; }
  // Without the history.
  TokenIds alone(const std::string& text) const;
  // After the history, whose oldest exchanges are forgotten until it fits. Nothing if there is nothing to answer.
  std::optional<TokenIds> go_on(const std::string& line, int64_t longest_prompt);
  void add_answer(const std::string& text);

 private:
  TokenIds encode(const OrderedJson& turns) const;

  const Prompter& prompter_;
  bool has_history_;
  ChatCells settings_;
  OrderedJson turns_ = OrderedJson::array();
};

}  // namespace finetune
