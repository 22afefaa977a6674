#pragma once

#include <map>
#include <stdexcept>

#include "config/config.h"
#include "data/lists.h"

// A survey of the data's columns, and the choice of the prompt's and the answer's. A wrong guess can put the answer in
// the prompt and still score well, so nothing is chosen unless the names or the cells allow only one sensible reading.
namespace finetune {

// What a column's cells are like.
struct ColumnSurvey {
  static constexpr size_t kMostValues = 50;
  static constexpr int64_t kCellsRead = 100;  // for turns and pictures

  std::string name;     // as the file has it
  bool nested = false;  // a field inside another column
  int64_t filled = 0;
  int64_t numbers = 0;
  int64_t dates = 0;                      // and times
  size_t longest = 0;                     // bytes
  std::string sample;                     // the start of its first cell
  bool turns = false;                     // the cells are lists of turns
  bool asks = false;                      // some lists start with a turn that is not the assistant's
  bool answers = false;                   // some lists end with the assistant's turn
  bool marks_pictures = false;            // some turns have a place for a picture
  int64_t named_pictures = 0;             // cells that look like pictures' paths or bytes
  bool has_pictures = false;              // some of those pictures exist
  std::map<std::string, int64_t> values;  // each value's number of rows, for the first kMostValues + 1

  bool holds_labels() const;
  bool holds_truths() const;
  bool names_pictures() const;
};

using Surveyed = std::vector<const ColumnSurvey*>;

// A first look at data whose layout is not known.
struct DataSurvey {
  // `named` are columns to look for, which may be fields inside others.
  explicit DataSurvey(Config config, std::vector<std::string> named = {});

  // The first of these columns that the data has, ignoring case. Else null.
  const ColumnSurvey* find(const std::vector<std::string>& names) const;
  bool has(const std::string& column) const { return find({column}) != nullptr; }
  Surveyed all() const {
    return transformed(columns, [](const ColumnSurvey& column) { return &column; });
  }

  std::string name;  // the first file's
  int64_t rows = 0;
  bool documents = false;             // each file is one document
  bool named_splits = false;          // some of the files are named to be held out
  std::vector<ColumnSurvey> columns;  // in file order, without the empty columns
  std::vector<ColumnSurvey> empty_columns;
};

// The columns that the user has named.
struct ColumnChoice {
  std::vector<std::string> inputs;
  std::optional<std::string> target;
};

// The user has to name more columns. The message gives the reason.
struct UnclearColumns : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A column that the data lacks is an InputError, which names `flag`.
const ColumnSurvey& named_column(const DataSurvey& data, const std::string& name, std::string_view flag);
std::string quoted_names(const Surveyed& columns);
// Whether the pattern is found in the column's name, as lower-case words with spaces between.
bool is_called(const ColumnSurvey& column, const std::string& pattern);

// The columns that could be a prompt or an answer: no ids, dates, measurements or settings of a chat.
Surveyed candidates_in(const DataSurvey& data);

// The answer's column. Null if there is only one candidate, which is then a document or a prompt with no answer.
const ColumnSurvey* choose_target(const DataSurvey& data, const Surveyed& candidates);
// An InputError if the only candidate looks like half of a table of prompts and answers, and not like documents.
void check_documents(const DataSurvey& data, const ColumnSurvey& column);
// The prompt's columns, from the candidates that are not answers.
Surveyed choose_inputs(const Surveyed& candidates);

}  // namespace finetune
