#pragma once

#include "data/encode/encoder.h"

namespace finetune {

// An example cut before one of its answers.
struct Question {
  TokenIds prompt;
  TokenIds answer;
};

// One question for each run of labels, which in a conversation is each of the assistant's turns. Never empty.
std::vector<Question> questions_of(const Example& example);
// The example's last question.
Question question_of(const Example& example);

// The special tokens among the examples' labels, such as <tool_call>.
std::set<int32_t> special_labels(const Examples& examples, const Tokenizer& tokenizer);

// Cuts the start off each prompt that fills the context, with a warning. For documents and ids, which have no cells.
// Such a prompt that has pictures is an InputError.
void leave_room_to_answer(std::span<TokenIds> prompts, int64_t context);

// Builds prompts exactly as training did, and knows which tokens end an answer.
class Prompter {
 public:
  // `shown` are the special tokens that belong to an answer's text.
  Prompter(const Config& config, const ModelText& model, std::set<int32_t> shown = {})
      : recipe_(config, model), shown_(std::move(shown)) {}

  void show_too(const std::set<int32_t>& ids) { shown_.insert(ids.begin(), ids.end()); }
  // From now on, truncates a prompt's cells, with a warning, if no answer would fit after the prompt.
  void cut_long_prompts();
  const Recipe& recipe() const { return recipe_; }
  const Tokenizer& tokenizer() const { return recipe_.tokenizer(); }
  int64_t context() const { return recipe_.context(); }

  // A prompt for every row of the config's data, in file order. The rows need no answers.
  std::vector<TokenIds> read_files() const;
  // For a config without prompt.chat. The text fills one column of the template, and `variables` fills the others.
  TokenIds from_text(std::string_view text, const OrderedJson& variables = {}) const {
    return from_cells(cells_with(text, variables), "the prompt");
  }
  // The next three add the prompt's pictures to `held`, for a caller whose PictureSet takes only requests.
  // The prompt for a row's cells, which are text or else JSON. `name` names the row in messages.
  TokenIds from_cells(const OrderedJson& cells, const std::string& name, Pictures* held = nullptr) const;
  // The prompt followed by the row's answer, as in training.
  TokenIds with_answer(const OrderedJson& cells, const std::string& name, Pictures* held = nullptr) const;
  // Applies the config's templates for the system prompt and the user's turns, and then the chat template. Without
  // prompt.chat, the conversation must be one user's turn, which goes to from_text.
  TokenIds from_conversation(ChatCells cells, Pictures* held = nullptr) const;
  // The column that a user's turn fills. Empty if the turn is fixed, as beside a picture.
  std::string text_column() const;
  // The columns that the prompt, or the user's turn, requires.
  std::vector<std::string> needed_columns() const;

  // Every end-of-sequence token that the model's files name, and the one that training put after each answer.
  TokenIds stop_ids() const;
  bool shows(int32_t id) const { return shown_.contains(id); }
  // The special tokens that are part of an answer's text: the shown tokens, except stop tokens and BOS.
  std::set<int32_t> answer_tokens() const;
  // Leaves out special tokens that are not shown, and gives U+FFFD for broken characters.
  std::string decode(std::span<const int32_t> ids) const;
  // The same for an answer, which gets the usual form whatever the chat format. The text of an answer that is
  // not yet `whole` is the start of its later text.
  std::string decode_answer(std::span<const int32_t> ids, bool whole = true) const;
  std::unique_ptr<AnswerReader> answer_reader() const;
  CallFormat call_format() const;

 private:
  OrderedJson cells_with(std::string_view text, const OrderedJson& variables) const;
  std::vector<TokenIds> encode(Table table, Pictures* held = nullptr) const;

  Recipe recipe_;
  std::set<int32_t> shown_;
  size_t longest_prompt_ = SIZE_MAX;
};

}  // namespace finetune
