#include "starter/columns.h"

#include "base/error.h"
#include "base/regex.h"
#include "base/strings.h"
#include "data/read/sources.h"
#include "starter/picture_columns.h"
#include "text/conversation.h"

namespace finetune {
namespace {

constexpr size_t kLongestLabel = 60;  // bytes

Table read_all(const std::vector<Table::Column>& columns, const std::vector<Source>& sources) {
  Notices quiet(true);  // the notices are given when the rows are read again for use
  return read_sources(sources, columns, quiet).table;
}

// The files' column names. A reader needs some requested names to find the header, and to tell a list of rows from a
// list inside one row, so this requests the usual names.
std::vector<std::string> find_names(const std::vector<Source>& sources) {
  std::vector<Table::Column> usual = {
      {"messages", true}, {"conversations", true}, {"segments", true}, {"input_ids", true}};
  for (const char* name :
       {"text", "label", "instruction", "input", "output", "prompt", "question", "answer", "response"})
    usual.push_back({name});
  return read_all(usual, sources).names();
}

// In any order of day, month and year, since only the kind of column matters.
bool is_date(std::string_view text) {
  static const Regex kDate = Regex::for_searching(
      R"((?i)^(?:[a-z]{3,9},? )?(?:\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}[- ][a-z]{3,9}\.?[- ]\d{2,4}|[a-z]{3,9}\.? \d{1,2},? \d{4}|\d{1,2}:\d\d))"
      R"((?:[ T,:][-+\d:., ]+(?:[ap]m)? ?[a-z]{0,4}| ?[ap]m)?$)");
  return text.size() <= kLongestLabel && kDate.is_found_in(text);
}

void survey_turns(std::string_view text, ColumnSurvey& column) {
  if (!holds_turns(text)) return;
  const OrderedJson turns = turns_in(text);
  if (turns.is_null()) return;
  column.turns = true;
  for (const std::string_view mark : {kImageMark, std::string_view(R"("image")")})
    column.marks_pictures |= text.find(mark) != std::string_view::npos;
  try {
    const OrderedJson messages = read_conversation({turns}).messages;
    column.asks |= messages.front()["role"] != "assistant";
    column.answers |= messages.back()["role"] == "assistant";
  } catch (const InputError&) {
    column.asks = column.answers = true;  // the encoder will name the row
  }
}

ColumnSurvey survey_column(const Table& table, size_t index) {
  ColumnSurvey column{table.columns()[index].name};
  for (int64_t row = 0; row < table.size(); ++row) {
    const std::string_view text = trim(table.at(row, index).text);
    if (text.empty() || text == "[]") continue;
    if (++column.filled == 1) column.sample = utf8_prefix(text, 4 * kLongestLabel);
    if (column.filled <= ColumnSurvey::kCellsRead) {
      survey_turns(text, column);
      survey_picture(text, table.origin(row).file, column);
    }
    column.longest = std::max(column.longest, text.size());
    if (read_number(text)) {
      ++column.numbers;
    } else if (is_date(text)) {
      ++column.dates;
    }
    if (column.values.size() <= ColumnSurvey::kMostValues)
      ++column.values[std::string(utf8_prefix(text, 4 * kLongestLabel))];
  }
  return column;
}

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

bool sounds_like_answer(const ColumnSurvey* column) {
  return is_called(*column, R"(\b(?:answer|reply|response|resolution|solution|output|completion|summary|translation|)"
                            R"(target)(?: text)?$)");
}

// Such a column is filled in after a case is closed, so new rows will lack it.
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

// Whether the column only describes a row, or is read by the chat template.
bool is_bookkeeping(const ColumnSurvey& column, const DataSurvey& data) {
  if (is_called(column, "^source$")) return !data.has("target");
  if (is_called(column, "^labels$")) return data.has("input_ids");
  return (column.dates > 0 && mostly(column.dates, column.filled) && !sounds_like_answer(&column)) ||
         is_called(column, R"((?:^| )(?:id|ids|idx|index|uuid|url|date|time|timestamp|masks?|#)$|^(?:unnamed|  ))"
                           R"(|^(?:split|dataset|license|meta|metadata|created at|system|history|tools)$)");
}

bool is_free_text(const ColumnSurvey* column) {
  return is_prompt_name(column) || !(column->holds_labels() || is_called(*column, "^category$"));
}

// The answer's column, if the data has a known layout. Every other column must have a prompt's name, or hold labels
// that describe the row. If the answer is itself a label, a second column of labels makes the choice unclear.
const ColumnSurvey* known_target(const DataSurvey& data, const Surveyed& candidates) {
  for (const auto& [prompt, answers] : kKnownLayouts) {
    const ColumnSurvey* answer = data.find(answers);
    if (answer == nullptr || !data.has(prompt)) continue;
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

bool ColumnSurvey::holds_labels() const {
  const int64_t distinct = std::ssize(values);
  return distinct >= 2 && values.size() <= kMostValues && filled >= 3 * distinct && longest <= kLongestLabel;
}

bool ColumnSurvey::holds_truths() const {
  return std::ranges::all_of(values, [](const auto& entry) { return read_truth(entry.first).has_value(); });
}

bool ColumnSurvey::names_pictures() const { return !turns && mostly(named_pictures, std::min(filled, kCellsRead)); }

DataSurvey::DataSurvey(Config config, std::vector<std::string> named) {
  config.prompt.document_column = "text";  // so that text files count as documents
  const std::vector<Source> sources = find_sources(config);
  name = sources.front().name;
  documents = sources.front().document;
  named_splits = have_named_splits(sources);

  const std::vector<std::string> names = find_names(sources);
  if (names.empty()) throw InputError("{}: there are no rows in the file. Check its content.", name);
  auto all = transformed(names, [](const std::string& column) { return Table::Column{column, true}; });
  named.emplace_back("input.messages");  // OpenAI's preferences
  for (const std::string& field : named) {
    const Table alone({{field}});
    if (alone.count_known(names) == 0 || alone.reads_inside(names)) all.push_back({field, true});
  }
  const Table table = read_all(all, sources);
  rows = table.size();
  for (size_t index = 0; index < table.columns().size(); ++index) {
    ColumnSurvey column = survey_column(table, index);
    column.nested = Table({{column.name}}).reads_inside(names);
    if (column.filled == 0 && index < names.size() && !trim(column.name).empty()) empty_columns.push_back(column);
    if (column.filled > 0) columns.push_back(std::move(column));
  }
  if (columns.empty()) throw InputError("{}: there are no rows in the file. Check its content.", name);
}

const ColumnSurvey* DataSurvey::find(const std::vector<std::string>& names) const {
  for (const std::string& wanted : names) {
    for (const ColumnSurvey& column : columns) {
      if (ascii_lower(trim(column.name)) == wanted) return &column;
    }
  }
  return nullptr;
}

const ColumnSurvey& named_column(const DataSurvey& data, const std::string& name, std::string_view flag) {
  const auto exact = std::ranges::find(data.columns, name, &ColumnSurvey::name);
  if (exact != data.columns.end()) return *exact;
  if (const ColumnSurvey* loose = data.find({ascii_lower(trim(name))})) return *loose;
  throw InputError("{}: no column {} with anything in it, which {} names. Choose from {}.", data.name, excerpt(name),
                   flag, quoted_names(data.all()));
}

std::string quoted_names(const Surveyed& columns) {
  return join(transformed(columns, [](const ColumnSurvey* column) { return excerpt(column->name); }));
}

bool is_called(const ColumnSurvey& column, const std::string& pattern) {
  return Regex::for_searching(pattern).is_found_in(words_of(column));
}

Surveyed candidates_in(const DataSurvey& data) {
  Surveyed found = data.all();
  std::erase_if(found,
                [&](const ColumnSurvey* column) { return is_bookkeeping(*column, data) || is_measurement(*column); });
  // Alpaca's `text` is its other columns in one, answer and all.
  if (data.has("instruction")) std::erase(found, data.find({"text"}));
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
  Surveyed texts = filtered(candidates, is_free_text);
  const bool answer_is_left =
      std::ranges::any_of(texts, sounds_like_answer) || std::ranges::any_of(texts, sounds_like_remark);
  if (texts.empty() || answer_is_left || (texts.size() > 1 && !std::ranges::all_of(texts, is_prompt_name)))
    throw UnclearColumns("it is not clear which columns make the prompt");
  std::ranges::stable_sort(
      texts, {}, [](const ColumnSurvey* column) { return std::ranges::find(kPromptNames, words_of(*column)); });
  return texts;
}

}  // namespace finetune
