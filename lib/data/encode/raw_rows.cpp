#include "data/encode/raw_rows.h"

#include <unordered_map>

#include "data/lists.h"

namespace finetune {
namespace {

// Of equally common values, the first.
Cell most_common(const Table& table, size_t column, const Rows& rows) {
  std::unordered_map<std::string_view, int64_t> counts;
  for (const int64_t row : rows) {
    if (const Cell cell = table.at(row, column); !cell.missing()) ++counts[cell.text];
  }
  const auto count = [&](int64_t row) {
    return table.at(row, column).missing() ? 0 : counts[table.at(row, column).text];
  };
  return table.at(*std::ranges::max_element(rows, {}, count), column);
}

// Gaps before the first value take that value, as in Ludwig.
void fill_from_neighbours(Table& table, size_t column, const Rows& rows) {
  const auto first = std::ranges::find_if(rows, [&](int64_t row) { return !table.at(row, column).missing(); });
  if (first == rows.end()) return;
  int64_t donor = *first;
  for (const int64_t row : rows) {
    if (table.at(row, column).missing()) table.set(row, column, table.at(donor, column));
    donor = row;
  }
}

// Returns a description of the value used, for the warning.
std::string fill(const FeatureConfig& feature, Table& table, Rows rows, const Rows& gaps) {
  const size_t column = table.index_of(feature.column);
  const MissingValues strategy = feature.missing_value_strategy;
  if (strategy == MissingValues::ForwardFill || strategy == MissingValues::BackFill) {
    std::ranges::sort(rows);  // neighbours in the file, even in a shuffled sample
    if (strategy == MissingValues::BackFill) std::ranges::reverse(rows);
    fill_from_neighbours(table, column, rows);
    return "a neighbouring row's value";
  }
  const std::string value(strategy == MissingValues::FillWithMode ? most_common(table, column, rows).text
                                                                  : std::string_view(feature.fill_value));
  for (const int64_t row : gaps) table.set(row, column, {Cell::Kind::Text, value});
  return excerpt(value);
}

}  // namespace

Rows RawRows::without(const std::string& column) const {
  return filtered(rows, [&, index = table.index_of(column)](int64_t row) { return table.at(row, index).missing(); });
}

void RawRows::drop_missing(const std::string& column, bool blank_too) const {
  const auto lacks = [&, index = table.index_of(column)](int64_t row) {
    return blank_too ? trim(table.at(row, index).text).empty() : table.at(row, index).missing();
  };
  const Rows gaps = filtered(rows, lacks);
  if (!gaps.empty()) notices.warn("Dropped {} with nothing in '{}'.", table.describe(gaps), column);
  std::erase_if(rows, lacks);
}

void RawRows::handle_missing(const FeatureConfig& feature) const {
  const Rows gaps = without(feature.column);
  if (gaps.empty()) return;
  const MissingValues strategy = feature.missing_value_strategy;
  const bool nothing_to_copy = gaps.size() == rows.size() && strategy != MissingValues::FillWithConst;
  if (strategy == MissingValues::DropRow || nothing_to_copy) return drop_missing(feature.column);
  const std::string value = fill(feature, table, rows, gaps);
  notices.warn("'{}' is missing in {}, and was filled with {}. The feature's missing_value_strategy chooses that.",
               feature.column, table.describe(gaps), value);
}

void RawRows::note_empty_fields(const PromptTemplate& prompt, std::string_view advice) const {
  for (const std::string& column : prompt.needed_columns()) {
    if (const Rows gaps = without(column); !gaps.empty())
      notices.note("'{}' is missing in {}, so the template has nothing there.{}", column, table.describe(gaps), advice);
  }
}

void RawRows::refuse_unread(const std::string& name, const Table::Tally& tally, std::string_view advice) const {
  if (config().preprocessing.ignore_unread_columns) return;
  throw InputError(
      "Nothing reads the column {}, in {}. {} To go on without it, set preprocessing.ignore_unread_columns to true.",
      chat::quoted_name(name), table.describe(tally), advice);
}

void RawRows::refuse_unread_if(bool (*matters)(const std::string&), std::string_view advice) const {
  for (const auto& [name, tally] : table.unread()) {
    if (matters(ascii_lower(trim(name)))) refuse_unread(name, tally, advice);
  }
}

void refuse_turns_as_text(const Config& config, std::string_view text, const std::string& column) {
  if (config.preprocessing.allow_turns_as_text || turns_in(text).is_null()) return;
  throw InputError(
      "'{}' holds turns of a conversation, which would be learned as their JSON text. Name the column in "
      "prompt.chat.column, or in prompt.chat.completion_column if it has only the answer. If the JSON itself is the "
      "answer, set preprocessing.allow_turns_as_text to true.",
      column);
}

namespace {

// The cells' total length, if each is cut to `cap`.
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
  // Even with a long template the cells get a quarter of the free tokens, so that the target has some input.
  const size_t allowed = max_length - std::min({target, max_length / 2, free - (free / 4)});
  return prompt - std::min(prompt, allowed);
}

CellTokens cut_cells(Encoded& row, CellTokens cells, size_t count, Cut where) {
  const size_t whole = tokens_within(cells);
  if (count == 0 || whole == 0) return cells;
  const size_t kept = whole - std::min(count, whole);
  size_t cap = 0;
  while (tokens_within(cells, cap + 1) <= kept) ++cap;
  size_t spare = kept - tokens_within(cells, cap);  // this many of the cut cells keep one more token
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
  return std::ranges::max(transformed(answers, [](const Encoded& answer) { return answer.input_ids.size(); }));
}

Encoded join_answers(const Encoded& prompt, std::vector<Encoded> answers, size_t max_length) {
  const std::vector<int32_t>& start = prompt.input_ids;
  for (Encoded& answer : answers) {
    answer.labels.assign(start.size(), kNoLabel);
    extend(answer.labels, answer.input_ids);
    answer.input_ids.insert(answer.input_ids.begin(), start.begin(), start.end());
    answer.pictures = prompt.pictures;
    answer.cut_to(max_length);
  }
  Encoded result = Encoded::of(std::move(answers));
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
