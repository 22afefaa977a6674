#pragma once

#include "data/encode/encoder.h"
#include "text/tokenizer.h"

// The one rule for a row that is too long, in training and in prediction. The template's own text stays, the target
// keeps up to half of the row, and the prompt's longest cells lose their middles: a long text often ends with its
// question.
namespace finetune {

// The stretches of a row's tokens that may be cut, in order.
using CellTokens = std::vector<Span>;

// From the cells' bytes in `text`. A token that has any of the template's own text belongs to no cell.
CellTokens find_cell_tokens(const Tokenizer& tokenizer, std::string_view text, std::vector<Span> cells);

// How many of its tokens a prompt must give up to a target of that length.
size_t excess_tokens(size_t prompt, const CellTokens& cells, size_t target, size_t max_length);

enum class Cut { Middle, End };

// Takes that many tokens, or all that the cells have, from the longest. Gives what is left of the cells.
CellTokens cut_cells(Encoded& row, CellTokens cells, size_t count, Cut where = Cut::Middle);

// In tokens. The answers of a pair cut their prompt alike.
size_t longest_of(const std::vector<Encoded>& answers);

// The prompt, then each answer, learned. What does not fit is cut from the answers' ends.
Encoded join_answers(const Encoded& prompt, std::vector<Encoded> answers, size_t max_length);

// The longest prompt to which the model can still give a short answer, whose length nobody knows beforehand.
size_t longest_prompt_to_answer(const Recipe& recipe);

}  // namespace finetune
