#include "starter/survey.h"

#include <algorithm>

#include "base/error.h"
#include "base/regex.h"
#include "base/strings.h"
#include "data/read/sources.h"
#include "data/split/keys.h"
#include "text/conversation.h"

namespace finetune {
namespace {

constexpr size_t kLongestLabel = 60;  // bytes
constexpr int64_t kConversationsRead = 100;

Table read_all(const std::vector<Table::Column>& columns, const std::vector<Source>& sources) {
  Table table(columns);
  Notices quiet(true);  // whoever uses the rows reads them again
  read_sources(sources, table, quiet);
  return table;
}

// A reader finds the header, and tells a list of rows from a list in one row, by the names that it is asked for.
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
    if (column.filled <= kConversationsRead) survey_turns(text, column);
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

}  // namespace

bool ColumnSurvey::holds_labels() const {
  const int64_t distinct = std::ssize(values);
  return distinct >= 2 && values.size() <= kMostValues && filled >= 3 * distinct && longest <= kLongestLabel;
}

bool ColumnSurvey::holds_truths() const {
  return std::ranges::all_of(values, [](const auto& entry) { return read_truth(entry.first).has_value(); });
}

DataSurvey::DataSurvey(Config config, const std::vector<std::string>& named) {
  config.prompt.document_column = "text";  // so that text files count as documents
  const std::vector<Source> sources = find_sources(config);
  name = sources.front().name;
  documents = sources.front().document;
  named_splits = have_named_splits(sources);

  std::vector<Table::Column> all;
  for (const std::string& column : find_names(sources)) all.push_back({column, true});
  if (!all.empty()) {
    std::vector<std::string> names;
    for (const Table::Column& column : all) names.push_back(column.name);
    std::vector<std::string> fields = named;
    fields.emplace_back("input.messages");  // OpenAI's preferences
    for (const std::string& field : fields) {
      const Table alone({{field}});
      if (alone.count_known(names) == 0 || alone.reads_inside(names)) all.push_back({field, true});
    }
    const Table table = read_all(all, sources);
    rows = table.size();
    for (size_t index = 0; index < table.columns().size(); ++index) {
      ColumnSurvey& column = columns.emplace_back(survey_column(table, index));
      column.nested = Table({{column.name}}).reads_inside(names);
      if (column.filled == 0 && index < names.size() && !trim(column.name).empty()) empty_columns.push_back(column);
    }
  }
  std::erase_if(columns, [](const ColumnSurvey& column) { return column.filled == 0; });
  if (columns.empty()) throw InputError("{}: there are no rows in it. Check the file.", name);
}

const ColumnSurvey* DataSurvey::find(const std::vector<std::string>& names) const {
  for (const std::string& wanted : names) {
    for (const ColumnSurvey& column : columns) {
      if (ascii_lower(trim(column.name)) == wanted) return &column;
    }
  }
  return nullptr;
}

}  // namespace finetune
