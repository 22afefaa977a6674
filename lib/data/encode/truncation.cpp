#include "data/encode/truncation.h"

#include <algorithm>

namespace finetune {
namespace {

// What the cells keep if none may be longer than `cap`.
size_t tokens_within(const CellTokens& cells, size_t cap = SIZE_MAX) {
  size_t total = 0;
  for (const Span& cell : cells) total += std::min(cell.end - cell.begin, cap);
  return total;
}

}  // namespace

CellTokens find_cell_tokens(const Tokenizer& tokenizer, std::string_view text, std::vector<Span> cells) {
  std::ranges::sort(cells, {}, &Span::begin);
  std::vector<Span> gaps;  // before each cell, and after the last
  size_t end = 0;
  for (const Span& cell : cells) {
    gaps.push_back({end, std::max(end, cell.begin)});
    end = std::max(end, cell.end);
  }
  gaps.push_back({end, text.size()});
  tokenizer.encode_spans(text, gaps);
  CellTokens tokens;
  for (size_t i = 0; i + 1 < gaps.size(); ++i) {
    if (gaps[i].end < gaps[i + 1].begin) tokens.push_back({gaps[i].end, gaps[i + 1].begin});
  }
  return tokens;
}

size_t excess_tokens(size_t prompt, const CellTokens& cells, size_t target, size_t max_length) {
  const size_t free = max_length - std::min(prompt - tokens_within(cells), max_length);
  // Beside a long template the cells still get a quarter of the rest, or the target would be learned from nothing.
  const size_t room = max_length - std::min({target, max_length / 2, free - (free / 4)});
  return prompt - std::min(prompt, room);
}

CellTokens cut_cells(Encoded& row, CellTokens cells, size_t count, Cut where) {
  const size_t whole = tokens_within(cells);
  if (count == 0 || whole == 0) return cells;
  const size_t kept = whole - std::min(count, whole);
  size_t cap = 0;
  while (tokens_within(cells, cap + 1) <= kept) ++cap;
  size_t spare = kept - tokens_within(cells, cap);  // so many of the cells that are cut keep one token more
  size_t removed = 0;
  for (Span& cell : cells) {
    const size_t length = cell.end - cell.begin;
    const size_t left = length <= cap ? length : cap + std::min<size_t>(spare, 1);
    spare -= left > cap ? 1 : 0;
    cell = {cell.begin - removed, cell.begin - removed + left};
    const auto first = static_cast<ptrdiff_t>(where == Cut::End ? cell.end : cell.end - (left / 2));
    for (std::vector<int32_t>* values : {&row.input_ids, &row.labels}) {
      if (values->empty()) continue;  // a prompt has no labels yet
      values->erase(values->begin() + first, values->begin() + first + static_cast<ptrdiff_t>(length - left));
    }
    removed += length - left;
  }
  row.prompt_cut = true;
  return cells;
}

size_t longest_of(const std::vector<Encoded>& answers) {
  size_t longest = 0;
  for (const Encoded& answer : answers) longest = std::max(longest, answer.input_ids.size());
  return longest;
}

Encoded join_answers(const Encoded& prompt, std::vector<Encoded> answers, size_t max_length) {
  const std::vector<int32_t>& start = prompt.input_ids;
  for (Encoded& answer : answers) {
    answer.labels.assign(start.size(), kNoLabel);
    answer.labels.insert(answer.labels.end(), answer.input_ids.begin(), answer.input_ids.end());
    answer.input_ids.insert(answer.input_ids.begin(), start.begin(), start.end());
    answer.cut_to(max_length);
  }
  Encoded result = std::move(answers.front());
  std::move(answers.begin() + 1, answers.end(), std::back_inserter(result.rest));
  result.prompt_cut = prompt.prompt_cut;
  if (!prompt.dropped.empty()) result.dropped = prompt.dropped;
  return result;
}

size_t longest_prompt_to_answer(const Recipe& recipe) {
  constexpr int64_t kShortAnswer = 256;
  const int64_t answer = recipe.config().generation.max_new_tokens.value_or(kShortAnswer);
  return recipe.context() - std::min({answer, kShortAnswer, recipe.context() / 2});
}

}  // namespace finetune
