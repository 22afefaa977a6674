#pragma once

#include <set>

#include "data/encode/encoder.h"

namespace finetune {

using TokenIds = std::vector<int32_t>;

// An example cut before one of its answers.
struct Question {
  TokenIds prompt;
  TokenIds answer;
};

// One for each stretch of labels: each of the assistant's turns, in a conversation. Never empty.
std::vector<Question> questions_of(const Example& example);
// The last of those.
Question question_of(const Example& example);

// Those that the examples teach, such as a <tool_call>.
std::set<int32_t> special_labels(const Examples& examples, const Tokenizer& tokenizer);

// For prompts with no cells to cut, such as documents and ids: keeps the end of one that fills the context, and warns.
void leave_room_to_answer(std::span<TokenIds> prompts, int64_t context);

// Makes prompts as training made the starts of its rows, and says where answers end.
class Prompter {
 public:
  // `shown` are the special tokens that belong to an answer's text.
  Prompter(const Config& config, const ModelText& model, std::set<int32_t> shown = {})
      : recipe_(config, model), shown_(std::move(shown)) {}

  void show_too(const std::set<int32_t>& ids) { shown_.insert(ids.begin(), ids.end()); }
  // From now on a prompt's cells are cut, with a warning, where it would leave the answer no room.
  void cut_long_prompts();
  const Recipe& recipe() const { return recipe_; }

  const Tokenizer& tokenizer() const { return recipe_.tokenizer(); }
  int64_t context() const { return recipe_.context(); }

  // One for every row of the config's data, in file order. The rows need no answers.
  std::vector<TokenIds> read_files() const;
  // Without prompt.chat. The text fills one column of the template, and `variables` must have the others that it needs.
  TokenIds from_text(std::string_view text, const OrderedJson& variables = {}) const;

  // The same for a row's cells, which are text or else JSON. `name` is for messages.
  TokenIds from_cells(const OrderedJson& cells, const std::string& name) const;
  // The same with the row's answer too, as training had it.
  TokenIds with_answer(const OrderedJson& cells, const std::string& name) const;
  // Through the chat template, after the config's templates for the system prompt and the user's turns. Without
  // prompt.chat there may be only one turn, the user's, which is as for from_text.
  TokenIds from_conversation(ChatCells cells) const;
  // The column that a user's turn fills.
  std::string text_column() const;
  // Those that the prompt, or the user's turn, cannot be made without.
  std::vector<std::string> needed_columns() const;

  // Every end-of-sequence token that the model's files name, and the one that training put after each answer.
  TokenIds stop_ids() const;
  bool shows(int32_t id) const { return shown_.contains(id); }
  // The special tokens that are part of an answer's text: those that are shown, but for the ends and BOS.
  std::set<int32_t> answer_tokens() const;
  // Without the other special tokens, and with U+FFFD for broken characters.
  std::string decode(std::span<const int32_t> ids) const;

 private:
  OrderedJson cells_with(std::string_view text, const OrderedJson& variables) const;
  std::vector<TokenIds> encode(Table& table) const;

  Recipe recipe_;
  std::set<int32_t> shown_;
  size_t longest_prompt_ = SIZE_MAX;
};

}  // namespace finetune
