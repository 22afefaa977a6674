#pragma once

#include "data/encode/picture_rows.h"
#include "data/encode/raw_rows.h"

namespace finetune {

// Reads a table's rows as conversations. A row holds a whole conversation, or a prompt and a separate answer, or the
// cells from which templates make one exchange.
class ChatRows {
 public:
  // Checks that the table has the prompt's columns, and with `answered` the answer's too.
  ChatRows(const RawRows& raw, bool answered);

  bool is_exchange() const { return user_.has_value(); }
  fs::path folder(int64_t row) const { return pictures_.folder(row); }
  bool reads(const std::string& column) const;
  void drop_incomplete(const RawRows& raw) const;

  // Whether the cells of the user's turn are all empty, where a template makes that turn.
  bool lacks_input(int64_t row) const;
  // The conversation with its answer; and a second with the rejected answer, if the row is a pair.
  std::vector<Conversation> answered(int64_t row) const;
  Conversation prompt(int64_t row) const;
  // The last turn's content, if that turn is the assistant's and is not empty. Else null.
  OrderedJson answer_text(int64_t row) const;
  // Empty unless the output is a category.
  std::string label(int64_t row) const;

 private:
  void find_columns(bool answered);
  ChatCells prompt_cells(int64_t row) const;
  OrderedJson answer_in(const Cell& own) const;
  Conversation with_answer(int64_t row, const OrderedJson& answer) const;
  Conversation in_place_of_answer(int64_t row, const Conversation& chosen, const OrderedJson& answer) const;

  const Config& config_;
  const Table& table_;
  PictureCells pictures_;
  std::optional<std::string> turns_;   // the column of the conversation, or of the prompt
  std::optional<std::string> answer_;  // the column of the answer, if it is separate
  std::optional<PromptTemplate> system_;
  std::optional<PromptTemplate> user_;
  std::optional<PromptTemplate> assistant_;
};

// Whether the two conversations first differ in an answer, and not in a system prompt or a user's turn.
bool share_prompt(const Conversation& one, const Conversation& other);

}  // namespace finetune
