#include <algorithm>
#include <array>
#include <charconv>

#include "base/error.h"
#include "base/strings.h"
#include "data/encode/encoder.h"
#include "data/encode/missing.h"
#include "data/encode/prompts.h"
#include "data/encode/truncation.h"

namespace finetune {
namespace {

constexpr std::string_view kSeparators = ", \t\r\n";
constexpr std::array kLossMasks = {"completion_mask", "assistant_masks", "loss_mask"};  // 0 where nothing is learned

// A JSON list, or what NumPy prints into a CSV cell: [1 2 3].
std::vector<int32_t> read_integers(std::string_view cell, std::string_view column) {
  std::string_view rest = trim(cell);
  if (rest.starts_with('[') && rest.ends_with(']')) rest = rest.substr(1, rest.size() - 2);
  std::vector<int32_t> values;
  for (size_t start = 0; (start = rest.find_first_not_of(kSeparators)) != std::string_view::npos;) {
    rest.remove_prefix(start);
    const std::string_view word = rest.substr(0, rest.find_first_of(kSeparators));
    const auto [end, error] = std::from_chars(word.begin(), word.end(), values.emplace_back());
    if (error != std::errc() || end != word.end()) {
      const std::string truth = column.find("mask") == std::string_view::npos ? "" : ascii_lower(word);
      values.back() = truth == "true" ? 1 : 0;
      if (truth != "true" && truth != "false")
        throw InputError("{} holds {}. Write a list of whole numbers, such as [1, 2, 3].", column, excerpt(word));
    }
    rest.remove_prefix(word.size());
  }
  return values;
}

std::vector<int32_t> read_beside_ids(std::string_view cell, std::string_view column, size_t ids) {
  std::vector<int32_t> values = read_integers(cell, column);
  if (values.size() != ids) {
    throw InputError("input_ids has {} tokens but {} has {}. Give one for each token.", ids, column, values.size());
  }
  return values;
}

void remove_padding(Encoded& row, const std::vector<int32_t>& mask) {
  size_t kept = 0;
  for (size_t i = 0; i < mask.size(); ++i) {
    if (mask[i] == 0) continue;
    row.input_ids[kept] = row.input_ids[i];
    row.labels[kept++] = row.labels[i];
  }
  row.input_ids.resize(kept);
  row.labels.resize(kept);
}

Encoded read_row(const Table& table, int64_t row) {
  const auto cell = [&](std::string_view column) { return table.at(row, table.index_of(column)); };
  Encoded result{read_integers(cell("input_ids").text, "input_ids")};
  const size_t length = result.input_ids.size();
  const Cell labels = cell("labels");
  result.labels = labels.missing() ? result.input_ids : read_beside_ids(labels.text, "labels", length);
  for (const char* column : kLossMasks) {
    if (cell(column).missing()) continue;
    const std::vector<int32_t> mask = read_beside_ids(cell(column).text, column, length);
    for (size_t i = 0; i < length; ++i) result.labels[i] = mask[i] == 0 ? kNoLabel : result.labels[i];
  }
  if (const Cell mask = cell("attention_mask"); !mask.missing()) {
    remove_padding(result, read_beside_ids(mask.text, "attention_mask", length));
  }
  return result;
}

Encoded read_segments(const Table& table, int64_t row, const Tokenizer& tokenizer) {
  const Json segments = Json::parse(table.at(row, table.index_of(kSegments)).text, nullptr, /*allow_exceptions=*/false);
  const auto refuse = [] {
    throw InputError(R"(its segments are malformed. Write them as [{{"label": true, "text": "..."}}].)");
  };
  if (!segments.is_array()) refuse();
  Encoded result;
  for (const Json& segment : segments) {
    if (!segment.contains("label") || !segment["label"].is_boolean() || !segment.contains("text") ||
        !segment["text"].is_string())
      refuse();
    for (const int32_t id : tokenizer.encode(segment["text"].get<std::string>(), Tokenizer::Specials::Omit)) {
      result.input_ids.push_back(id);
      result.labels.push_back(segment["label"] == true ? id : kNoLabel);
    }
  }
  return result;
}

}  // namespace

std::vector<Table::Column> token_columns() {
  std::vector<Table::Column> columns = {{"input_ids", true}, {"labels", true}, {"attention_mask", true}};
  for (const char* mask : kLossMasks) columns.push_back({mask, true});
  return columns;
}

RowEncoder token_encoder(const Recipe& recipe, const Table& table, Rows& rows, Notices& notices) {
  table.require("input_ids", "data that is already tokenised");
  drop_missing("input_ids", table, rows, notices);
  const auto may_mask = [](const std::string& name) {
    return name.find("mask") != std::string::npos || name.find("weight") != std::string::npos || name == "label";
  };
  refuse_unread_columns(recipe, table, may_mask, "Give `labels`, with -100 where nothing is learned.");
  return [&recipe, &table](int64_t row) {
    Encoded result = read_row(table, row);
    result.cut_to(recipe.max_length());
    return result;
  };
}

// A row that is learned from its start has no answer of its own, and is continued.
RowEncoder token_prompt_encoder(const Table& table) {
  table.require("input_ids", "data that is already tokenised");
  return [&table](int64_t row) {
    const Encoded whole = read_row(table, row);
    const bool answered = std::ranges::count(whole.labels, kNoLabel) > 0;
    return Encoded{answered ? question_of({whole.input_ids, whole.labels}).prompt : whole.input_ids};
  };
}

std::vector<Table::Column> token_pair_columns() {
  return {{"prompt_ids", true}, {kChosenIds, true}, {kRejectedIds, true}};
}

RowEncoder token_pair_encoder(const Recipe& recipe, const Table& table, Rows& rows, Notices& notices) {
  drop_missing(kChosenIds, table, rows, notices);
  return [&recipe, &table](int64_t row) {
    const auto cell = [&](const char* column) { return table.at(row, table.index_of(column)); };
    const auto ids = [&](const char* column) { return Encoded{read_integers(cell(column).text, column)}; };
    std::vector<Encoded> answers = {ids(kChosenIds)};
    const bool paired = !cell(kRejectedIds).missing() && !recipe.config().trainer.preference.rejected_column.empty();
    if (paired) answers.push_back(ids(kRejectedIds));
    Encoded prompt = ids("prompt_ids");
    const CellTokens whole = {{0, prompt.input_ids.size()}};
    cut_cells(prompt, whole, excess_tokens(whole[0].end, whole, longest_of(answers), recipe.max_length()));
    return join_answers(prompt, std::move(answers), recipe.max_length());
  };
}

// Axolotl's template-free rows: [{"label": false, "text": "<s>Q"}, {"label": true, "text": "A</s>"}].

RowEncoder segment_encoder(const Recipe& recipe, const Table& table, Rows& rows, Notices& notices) {
  table.require(kSegments, "data in segments");
  drop_missing(kSegments, table, rows, notices);
  return [&recipe, &table, &tokenizer = recipe.tokenizer()](int64_t row) {
    Encoded result = read_segments(table, row, tokenizer);
    result.cut_to(recipe.max_length());
    return result;
  };
}

RowEncoder segment_prompt_encoder(const Recipe& recipe, const Table& table) {
  return [&table, &tokenizer = recipe.tokenizer()](int64_t row) {
    const Encoded whole = read_segments(table, row, tokenizer);
    return Encoded{question_of({whole.input_ids, whole.labels}).prompt};
  };
}

}  // namespace finetune
