#pragma once

#include "base/files.h"
#include "config/config.h"

// Chat templates that take the place of a model's own.
namespace finetune {

// The template that the config gives the model in this folder, if any. prompt.chat.template_from may be downloaded.
std::optional<std::string> configured_chat_template(const PromptConfig& prompt, const fs::path& model);

// Appends the special tokens that the template of `template_from` writes, unless the model or `new_tokens` has them.
void add_missing_tokens(const std::string& template_from, const fs::path& model, std::vector<std::string>& new_tokens);

}  // namespace finetune
