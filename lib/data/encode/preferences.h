#pragma once

#include "data/encode/encoder.h"

// What preference rows have beyond a prompt and an answer, whatever their kind.
namespace finetune {

// The names that TRL, OpenAI, ms-swift, LLaMA-Factory and Argilla give these columns. TRL's come first.
inline const std::vector<std::string> kChosenNames = {"chosen", "chosen_response", "response_chosen", "chosen_messages",
                                                      "preferred_output"};
inline const std::vector<std::string> kRejectedNames = {"rejected", "rejected_response", "response_rejected",
                                                        "rejected_messages", "non_preferred_output"};
inline const std::vector<std::string> kVerdictNames = {"label", "kto_tag"};

// Lets a column that has TRL's name be found under the other tools' names too.
void add_other_names(std::vector<Table::Column>& columns);

// Supervised training would learn the bad answers of KTO's rows, which is an InputError. Of pairs it learns the chosen
// answers, with a note.
void check_for_preferences(const Recipe& recipe, const Table& table, Notices& notices);

std::vector<Table::Column> preference_columns(const TrainerConfig& trainer);

// Missing unless the row is a pair.
Cell rejected_cell(const TrainerConfig& trainer, const Table& table, int64_t row);

// How far a pair's chosen answer should outscore the other, by the tag of the chosen one.
double margin_of(const Tag& chosen);

// Marks what `answers` gives as a pair or, for KTO, as one good or bad answer. Drops the rows that are neither.
RowEncoder with_roles(RowEncoder answers, const TrainerConfig& trainer, const std::string& rejected_column,
                      const Table& table, Rows& rows, Notices& notices);

}  // namespace finetune
