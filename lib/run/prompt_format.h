#pragma once

#include "data/encode/prompts.h"

namespace finetune {

// What programs that do not know the run need, to turn a plain request into the prompt that it was trained on.
struct PromptFormat {
  std::optional<std::string> chat_template;  // nothing: the base's own, or the config's file, is right as it is
  bool rewrites_text = false;                // it lower-cases or escapes the user's turn
  std::vector<std::string> left_to_user;     // what no chat template can do, in words
};

// Who tokenises the template's text. After BOS, llama.cpp starts a new word; Transformers may not.
enum class Runtime { Transformers, LlamaCpp };

// Where the run's format cannot be a chat template, the template passes a request on as it is.
PromptFormat prompt_format(const Prompter& prompter, Runtime runtime);

// Whether the template is one of those, and fills in prompt.chat.user itself.
bool writes_turns(std::string_view chat_template);

}  // namespace finetune
