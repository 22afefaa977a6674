#pragma once

#include "data/encode/raw_rows.h"

// What rows carry beyond a prompt and an answer, for objectives that learn from pairs, verdicts or rewards.
namespace finetune {

// The names that TRL, OpenAI, ms-swift, LLaMA-Factory and Argilla give these columns. TRL's come first.
inline const std::vector<std::string> kChosenNames = {"chosen", "chosen_response", "response_chosen", "chosen_messages",
                                                      "preferred_output"};
inline const std::vector<std::string> kRejectedNames = {"rejected", "rejected_response", "response_rejected",
                                                        "rejected_messages", "non_preferred_output"};

// Adds the columns of pairs and verdicts, and lets each column with TRL's name be found under the other tools' names.
void add_preference_columns(const TrainerConfig& trainer, std::vector<Table::Column>& columns);
// For supervised training. KTO's rows are an InputError, since their bad answers would be learned. Pairs get a note
// that only the chosen answers are learned.
void check_for_preferences(const RawRows& raw);
// Missing unless the row is a pair.
Cell rejected_cell(const TrainerConfig& trainer, const Table& table, int64_t row);
// Marks each result of `answers` as a pair or, for KTO, as one good or bad answer. Drops the rows that are neither.
RowEncoder with_roles(RowEncoder answers, const std::string& rejected_column, const RawRows& raw);
// How far a pair's chosen answer should outscore the rejected answer.
inline double margin_of(const Tag& chosen) { return read_number(chosen.text).value_or(0); }

// What a reward may read of a row. It is stored in the example's Tag::text.
struct PromptRow {
  OrderedJson cells;                  // by column
  std::optional<std::string> target;  // the output feature, or a conversation's last answer
  OrderedJson turns;                  // of the prompt, if it is a conversation

  static PromptRow of(const Examples& examples, int64_t row);
};

// For training on rewards: an example is the prompt, followed by one placeholder label for the answer to be sampled.
RowEncoder prompt_row_encoder(const RawRows& raw);
inline std::span<const int32_t> prompt_of(const Example& example) {
  return example.input_ids.first(example.input_ids.size() - 1);
}

}  // namespace finetune
