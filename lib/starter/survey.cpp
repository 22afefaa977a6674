#include "starter/survey.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "data/read/sources.h"

namespace finetune {
namespace {

constexpr size_t kLongestLabel = 60;  // bytes

Table read_all(const std::vector<Table::Column>& columns, const std::vector<Source>& sources) {
  Table table(columns);
  Notices quiet(true);  // whoever uses the rows reads them again
  for (const Source& source : sources) read_source(source, table, quiet);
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

ColumnSurvey survey_column(const Table& table, size_t index) {
  ColumnSurvey column{table.columns()[index].name};
  for (int64_t row = 0; row < table.size(); ++row) {
    const std::string_view text = trim(table.at(row, index).text);
    if (text.empty() || text == "[]") continue;
    if (++column.filled == 1) column.turns = holds_turns(text);
    column.longest = std::max(column.longest, text.size());
    if (text.find_first_not_of("+-.,:/0123456789") == std::string_view::npos) ++column.numbers;
    if (column.values.size() <= ColumnSurvey::kMostValues) column.values.emplace(utf8_prefix(text, 4 * kLongestLabel));
  }
  return column;
}

}  // namespace

bool ColumnSurvey::holds_labels() const {
  const int64_t distinct = std::ssize(values);
  return distinct >= 2 && values.size() <= kMostValues && filled >= 3 * distinct && longest <= kLongestLabel;
}

bool ColumnSurvey::holds_truths() const {
  return std::ranges::all_of(values, [](const std::string& value) {
    const std::string word = ascii_lower(value);
    return word == "true" || word == "false";
  });
}

DataSurvey::DataSurvey(Config config) {
  config.prompt.document_column = "text";  // so that text files count as documents
  const std::vector<Source> sources = find_sources(config);
  name = sources.front().name;
  documents = sources.front().document;
  named_splits = have_named_splits(sources);

  std::vector<Table::Column> all;
  for (const std::string& column : find_names(sources)) all.push_back({column, true});
  if (!all.empty()) {
    const Table table = read_all(all, sources);
    rows = table.size();
    for (size_t index = 0; index < all.size(); ++index) columns.push_back(survey_column(table, index));
  }
  std::erase_if(columns, [](const ColumnSurvey& column) { return column.filled == 0; });
  if (columns.empty()) throw InputError("{}: there are no rows in it. Check the file.", name);
}

const ColumnSurvey* DataSurvey::find(std::initializer_list<std::string_view> names) const {
  for (const std::string_view wanted : names) {
    for (const ColumnSurvey& column : columns) {
      if (ascii_lower(trim(column.name)) == wanted) return &column;
    }
  }
  return nullptr;
}

}  // namespace finetune
