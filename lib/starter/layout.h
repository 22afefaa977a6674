#pragma once

#include <optional>

#include "base/json.h"
#include "starter/survey.h"

namespace finetune {

struct LayoutOptions {
  bool chats = false;                 // the model has a chat template
  bool needs_answers = true;          // else the rows may be prompts alone
  std::optional<std::string> target;  // the column to learn, if the user has said
};

struct RowLayout {
  OrderedJson keys;                  // the features, `prompt`, and `trainer` if the rows are preferences
  std::vector<std::string> guesses;  // sentences
};

// Guesses what the rows are from their columns' names and content.
RowLayout recognise_layout(const DataSurvey& data, const LayoutOptions& options);

// The keys for a prompt with an answer in the column `target`. `prompt` is a template.
OrderedJson exchange_keys(const std::string& prompt, const std::string& input, const std::string& target, bool chats);

// The column as a field of a template.
std::string template_field(std::string column);

}  // namespace finetune
