#pragma once

#include "serve/answers.h"

namespace finetune {

// The body of a request to /v1/chat/completions or /v1/completions.
struct OpenAiRequest {
  // A parameter that is wrong, or that cannot be honoured, is a Refusal.
  OpenAiRequest(const Service& service, const OrderedJson& body, bool chat);

  bool chat;
  const ServedModel* model = nullptr;
  std::vector<Generator::Request> requests;  // `n` for each prompt
  int64_t prompt_tokens = 0;
  TextRules text_rules;
  bool streams = false;
  bool streams_usage = false;
  std::optional<int64_t> alternatives;  // for each token, if log-probabilities are asked for
  bool has_tools = false;
  bool one_call_only = false;
  bool starts_in_reasoning = false;  // the template has opened it

  const Prompter& prompter() const { return chat ? model->chat_prompter() : model->prompter(); }
};

// One that is not there is a Refusal.
const ServedModel& find_model(const Service& service, const std::string& name);

}  // namespace finetune
