#pragma once

#include "data/encode/prompts.h"
#include "options.h"

namespace finetune {

// Sees that `predict`'s flags fill every column of the prompt: --column those that it names, and --prompt or a line of
// input the one that is left. Anything else is a ConfigError.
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
