#pragma once

#include "base/json.h"
#include "starter/columns.h"

namespace finetune {

struct LayoutOptions {
  bool chats = false;         // the model has a chat template
  bool needs_answers = true;  // else the rows may be prompts alone
  ColumnChoice choice;
  OrderedJson trainer = OrderedJson::object();  // the `trainer` keys that the user has set
  SimilarLabels similar_labels = SimilarLabels::Refuse;
  std::optional<std::vector<std::string>> image_columns;  // if the user has set prompt.image_columns
};

struct RowLayout {
  OrderedJson keys;                  // the features, `prompt`, and `trainer` if the rows are preferences
  std::vector<std::string> guesses;  // sentences for the config's comments
};

// Recognises the rows' layout by the columns' names and content. Throws UnclearColumns if several layouts fit.
RowLayout recognise_layout(const DataSurvey& data, const LayoutOptions& options);

// The traits of the objective that the `trainer` keys name. Null if they name none.
const ObjectiveTraits* named_objective(const OrderedJson& trainer);

// The keys for a prompt with an answer in the column `target`. `prompt` is a template.
OrderedJson exchange_keys(const std::string& prompt, const std::string& input, const std::string& target, bool chats);

// A list of one feature, for input_features or output_features.
inline OrderedJson feature(const std::string& name) { return OrderedJson::array({{{"name", name}}}); }
// The keys for a prompt template without a chat template.
inline OrderedJson template_keys(const std::string& text, const std::string& input, const std::string& target) {
  return {{"input_features", feature(input)}, {"output_features", feature(target)}, {"prompt", {{"template", text}}}};
}
// The keys for documents, and for conversations, in that column.
inline OrderedJson document_keys(const std::string& column) { return {{"prompt", {{"text", {{"column", column}}}}}}; }
inline OrderedJson chat_keys(const std::string& column) { return {{"prompt", {{"chat", {{"column", column}}}}}}; }

// The text with its braces doubled, for a template.
std::string literal(std::string_view text);
// The column as a field of a template.
std::string template_field(std::string column);

}  // namespace finetune
