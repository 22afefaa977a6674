#include "starter/columns.h"

#include <algorithm>

#include "base/error.h"
#include "base/regex.h"
#include "base/strings.h"
#include "data/read/table.h"

namespace finetune {
namespace {

// In the order in which a prompt has them.
const std::vector<std::string> kPromptNames = {"instruction", "title",    "subject", "context", "passage",
                                               "prompt",      "question", "query",   "input",   "text",
                                               "sentence",    "body",     "content"};

// Layouts that public datasets share: a prompt's name, with the names that its answer may have.
const std::vector<std::pair<std::string, std::vector<std::string>>> kKnownLayouts = {
    {"instruction", {"output", "response", "completion", "answer"}},
    {"prompt", {"completion", "response", "output", "answer"}},
    {"question", {"answer", "response"}},
    {"query", {"response", "answer"}},
    {"input", {"output", "target"}},
    {"text", {"label_text", "label"}},
    {"sentence", {"label_text", "label"}}};

// "Agent Reply", agent_reply and agentReply are all "agent reply".
std::string words_of(const ColumnSurvey& column) {
  std::string words;
  for (const char letter : trim(column.name)) {
    if (letter >= 'A' && letter <= 'Z' && !words.empty() && words.back() >= 'a' && words.back() <= 'z') words += ' ';
    words += letter == '_' || letter == '-' ? ' ' : letter;
  }
  return ascii_lower(words);
}

bool is_called(const ColumnSurvey& column, const std::string& pattern) {
  return Regex::for_searching(pattern).is_found_in(words_of(column));
}

bool sounds_like_answer(const ColumnSurvey* column) {
  return is_called(
      *column,
      R"(\b(?:answer|reply|response|resolution|solution|output|completion|summary|translation|target)(?: text)?$)");
}

// Written once a case has been dealt with, so that a new one has none.
bool sounds_like_remark(const ColumnSurvey* column) {
  return is_called(*column, R"(\b(?:notes?|internal|remarks?)\b)");
}

bool is_prompt_name(const ColumnSurvey* column) { return std::ranges::count(kPromptNames, words_of(*column)) > 0; }

// A few stray cells, such as N/A, do not change what a column is.
bool mostly(int64_t count, int64_t all) { return 10 * count >= 9 * all; }

bool is_measurement(const ColumnSurvey& column) {
  return mostly(column.numbers, column.filled) && !column.holds_labels() && !sounds_like_answer(&column) &&
         !is_prompt_name(&column) && !is_called(column, "^label$");
}

// Describes a row, or is read by the chat template.
bool is_bookkeeping(const ColumnSurvey& column, const DataSurvey& data) {
  if (is_called(column, "^source$")) return data.find({"target"}) == nullptr;
  if (is_called(column, "^labels$")) return data.find({"input_ids"}) != nullptr;
  return (column.dates > 0 && mostly(column.dates, column.filled) && !sounds_like_answer(&column)) ||
         is_called(column, R"((?:^| )(?:id|ids|idx|index|uuid|url|date|time|timestamp|masks?|#)$|^(?:unnamed|  ))"
                           R"(|^(?:split|dataset|license|meta|metadata|created at|system|history|tools)$)");
}

bool is_free_text(const ColumnSurvey* column) {
  return is_prompt_name(column) || !(column->holds_labels() || is_called(*column, "^category$"));
}

// Other columns must be parts of the prompt by name, or labels that describe the row. Beside a label to learn, any
// such could be the one that was meant.
const ColumnSurvey* known_target(const DataSurvey& data, const Surveyed& candidates) {
  for (const auto& [prompt, answers] : kKnownLayouts) {
    const ColumnSurvey* answer = data.find(answers);
    if (answer == nullptr || data.find({prompt}) == nullptr) continue;
    const bool labelled = answers.back() == "label";
    const auto is_explained = [&](const ColumnSurvey* column) {
      if (column == answer || (labelled && column == data.find({"label"}))) return true;
      if (column == data.find({"text"}) && prompt == "prompt") return false;  // which may hold the answer too
      return is_prompt_name(column) || (!is_free_text(column) && !labelled && !sounds_like_answer(column));
    };
    if (std::ranges::all_of(candidates, is_explained)) return answer;
  }
  return nullptr;
}

// Whether two columns can only be read in this direction.
bool is_answer_to(const ColumnSurvey* answer, const ColumnSurvey* prompt, int64_t rows) {
  if (sounds_like_answer(prompt) || sounds_like_remark(prompt) || sounds_like_remark(answer) || !is_free_text(prompt))
    return false;
  return sounds_like_answer(answer) ||
         (answer->holds_labels() && !is_prompt_name(answer) && mostly(answer->filled, rows));
}

}  // namespace

const ColumnSurvey& named_column(const DataSurvey& data, const std::string& name, std::string_view flag) {
  const auto exact = std::ranges::find(data.columns, name, &ColumnSurvey::name);
  if (exact != data.columns.end()) return *exact;
  if (const ColumnSurvey* loose = data.find({ascii_lower(trim(name))})) return *loose;
  Surveyed all;
  for (const ColumnSurvey& column : data.columns) all.push_back(&column);
  throw InputError("{}: no column {} with anything in it, which {} names. Choose from {}.", data.name, excerpt(name),
                   flag, quoted_names(all));
}

std::string quoted_names(const Surveyed& columns) {
  std::vector<std::string> names;
  for (const ColumnSurvey* column : columns) names.push_back(excerpt(column->name));
  return join(names);
}

Surveyed candidates_in(const DataSurvey& data) {
  Surveyed found;
  for (const ColumnSurvey& column : data.columns) {
    if (!is_bookkeeping(column, data) && !is_measurement(column)) found.push_back(&column);
  }
  // Alpaca's `text` is its other columns in one, answer and all.
  if (data.find({"instruction"}) != nullptr) std::erase(found, data.find({"text"}));
  return found;
}

const ColumnSurvey* choose_target(const DataSurvey& data, const Surveyed& candidates) {
  if (const ColumnSurvey* known = known_target(data, candidates)) return known;
  if (candidates.size() == 2) {
    if (is_answer_to(candidates[0], candidates[1], data.rows)) return candidates[0];
    if (is_answer_to(candidates[1], candidates[0], data.rows)) return candidates[1];
  }
  // A number beside the only text, such as a price or a label's id, may be what is to be learned.
  const bool has_numbers = std::ranges::any_of(data.columns, [&](const ColumnSurvey& column) {
    return mostly(column.numbers, column.filled) && (!is_bookkeeping(column, data) || column.holds_labels());
  });
  if (candidates.size() == 1 && !has_numbers) return nullptr;
  throw UnclearColumns("the columns can be read in more than one way");
}

void check_documents(const DataSurvey& data, const ColumnSurvey& column) {
  const auto lost = std::ranges::find_if_not(data.empty_columns,
                                             [&](const ColumnSurvey& empty) { return is_bookkeeping(empty, data); });
  if (lost == data.empty_columns.end() && is_free_text(&column)) return;
  const std::string cause = lost == data.empty_columns.end()
                                ? fmt::format("{} holds labels, and no column has their texts", excerpt(column.name))
                                : fmt::format("{} is empty in every row", excerpt(lost->name));
  throw InputError("{}: {}. Give each row a prompt and an answer; or to learn {} as documents, pass --set {}.",
                   data.name, cause, excerpt(column.name), printable(shell_word("prompt.text.column=" + column.name)));
}

Surveyed choose_inputs(const Surveyed& candidates) {
  if (candidates.size() == 1) return candidates;
  Surveyed texts;
  std::ranges::copy_if(candidates, std::back_inserter(texts), is_free_text);
  const bool answer_is_left =
      std::ranges::any_of(texts, sounds_like_answer) || std::ranges::any_of(texts, sounds_like_remark);
  if (texts.empty() || answer_is_left || (texts.size() > 1 && !std::ranges::all_of(texts, is_prompt_name)))
    throw UnclearColumns("it is not clear which columns make the prompt");
  std::ranges::stable_sort(
      texts, {}, [](const ColumnSurvey* column) { return std::ranges::find(kPromptNames, words_of(*column)); });
  return texts;
}

}  // namespace finetune
