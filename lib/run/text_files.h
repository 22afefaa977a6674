#pragma once

#include "data/encode/prompts.h"

namespace finetune {

// Changes the copies of the base's small files in an adapter's or a merged model's folder, so that other programs
// answer as `predict` does. They get the run's stop tokens and sampling settings, print the tokens that it taught, and
// find the end of a reward model's row.
void fit_text_files(const fs::path& folder, const Prompter& prompter);

// If the config has a system prompt, says that `output` holds it, since people share such files.
void note_system_prompt(const Config& config, const fs::path& output);

}  // namespace finetune
