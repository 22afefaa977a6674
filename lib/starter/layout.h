#pragma once

#include "base/json.h"
#include "starter/columns.h"

namespace finetune {

struct LayoutOptions {
  bool chats = false;         // the model has a chat template
  bool needs_answers = true;  // else the rows may be prompts alone
  ColumnChoice choice;
  OrderedJson trainer = OrderedJson::object();  // the keys that the user has set
  SimilarLabels similar_labels = SimilarLabels::Refuse;
};

struct RowLayout {
  OrderedJson keys;                  // the features, `prompt`, and `trainer` if the rows are preferences
  std::vector<std::string> guesses;  // sentences
};

// What the rows are, by their columns' names and content. Throws UnclearColumns where those do not settle it.
RowLayout recognise_layout(const DataSurvey& data, const LayoutOptions& options);

// The keys for a prompt with an answer in the column `target`. `prompt` is a template.
OrderedJson exchange_keys(const std::string& prompt, const std::string& input, const std::string& target, bool chats);

// For conversations in that column.
OrderedJson chat_keys(const std::string& column);
// A list of one feature.
OrderedJson feature(const std::string& name);

// The text with its braces doubled, for a template.
std::string literal(std::string_view text);
// The column as a field of a template.
std::string template_field(std::string column);

}  // namespace finetune
