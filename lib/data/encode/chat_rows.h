#pragma once

#include "data/encode/encoder.h"
#include "text/prompt_template.h"

namespace finetune {

// Reads a table's rows as conversations: whole ones, a prompt with its answer apart, or one exchange made by templates.
class ChatRows {
 public:
  // Checks that the table has the columns: unless `answered`, only the prompt's.
  ChatRows(const Config& config, const Table& table, bool answered);

  bool is_exchange() const { return user_.has_value(); }
  bool reads(const std::string& column) const;
  void drop_incomplete(Rows& rows, Notices& notices) const;

  // Whether the cells of the user's turn are all empty, where a template makes that turn.
  bool lacks_input(int64_t row) const;
  // With its answer; and then with the rejected one, if the row is a pair.
  std::vector<Conversation> answered(int64_t row) const;
  Conversation prompt(int64_t row) const;
  // The content of the last turn, if the row has an answer and that is it. Else null.
  OrderedJson answer_text(int64_t row) const;
  // Empty unless the output is a category.
  std::string label(int64_t row) const;

 private:
  void find_columns(bool answered);
  OrderedJson cell(int64_t row, std::string_view column) const;
  std::string render(const PromptTemplate& turn, int64_t row) const;
  ChatCells prompt_cells(int64_t row) const;
  OrderedJson answer_in(const Cell& own) const;
  Conversation with_answer(int64_t row, const OrderedJson& answer) const;
  Conversation in_place_of_answer(int64_t row, const Conversation& chosen, const OrderedJson& answer) const;

  const Config& config_;
  const Table& table_;
  std::optional<std::string> turns_;   // the column of the conversation, or of the prompt
  std::optional<std::string> answer_;  // the column of the answer, if that is apart
  std::optional<PromptTemplate> system_;
  std::optional<PromptTemplate> user_;
  std::optional<PromptTemplate> assistant_;
};

// Whether the two have the same turns up to an answer.
bool share_prompt(const Conversation& one, const Conversation& other);

}  // namespace finetune
