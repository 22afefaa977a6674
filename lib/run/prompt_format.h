#pragma once

#include "data/encode/prompts.h"

namespace finetune {

// How other programs can turn a plain request into the prompt that the run was trained on.
struct PromptFormat {
  std::optional<std::string> chat_template;  // unset if the base's template, or the config's, needs no change
  bool rewrites_text = false;                // the template lower-cases or escapes the user's turn
  std::vector<std::string> left_to_user;     // instructions for what no chat template can do
};

// The program that tokenises the template's text. After BOS, llama.cpp starts a new word; Transformers may not.
enum class Runtime { Transformers, LlamaCpp };

// Where the run's format cannot be a chat template, the template passes a request on as it is.
PromptFormat prompt_format(const Prompter& prompter, Runtime runtime);

// Whether the template came from prompt_format, and so fills in prompt.chat.user itself.
bool writes_turns(std::string_view chat_template);

// Changes the copies of the base's small files in an adapter's or a merged model's folder, so that other programs
// answer as `predict` does. Those programs get the run's stop tokens and sampling settings, print the special tokens
// that the run taught, and find the end of a reward model's row.
void fit_text_files(const fs::path& folder, const Prompter& prompter);

// If the config has a system prompt, notes that `output` contains the prompt, since people share such files.
void note_system_prompt(const Config& config, const fs::path& output);

}  // namespace finetune
