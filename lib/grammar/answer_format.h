#pragma once

#include "data/encode/prompts.h"

namespace finetune {

// In a grammar's vocabulary, this control character starts each special token that is no part of a text.
constexpr const char* kMarkerPrefix = "\x01";

// What an answer must be: JSON, or calls, or either.
struct AnswerFormat {
  struct Function {
    std::string name;
    OrderedJson parameters;
  };

  std::optional<OrderedJson> schema;  // this and each function's parameters come from enforceable_schema
  std::vector<Function> functions;
  bool one_call_only = false;

  // The format in the model's own syntax, as XGrammar's "structural tag". For GrammarCompiler.
  std::string describe(const Prompter& prompter) const;
};

// A grammar applies from an answer's first token. So for a chat model that reasons first, this ends the prompt with an
// empty block of reasoning.
void skip_reasoning(std::span<TokenIds> prompts, const Prompter& prompter);

}  // namespace finetune
