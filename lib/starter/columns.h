#pragma once

#include <optional>
#include <stdexcept>

#include "starter/survey.h"

// Which columns are the prompt and which is the answer. A wrong guess can train on the answer itself and still score
// well, so nothing is chosen unless the names or the cells leave one sensible reading.
namespace finetune {

using Surveyed = std::vector<const ColumnSurvey*>;

// What the user has said, by name.
struct ColumnChoice {
  std::vector<std::string> inputs;
  std::optional<std::string> target;
};

// The user has to say more. The message is the reason.
struct UnclearColumns : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A column that the data lacks is an InputError, which names `flag`.
const ColumnSurvey& named_column(const DataSurvey& data, const std::string& name, std::string_view flag);
std::string quoted_names(const Surveyed& columns);

// The columns that could be a prompt or an answer: no ids, dates, measurements or settings of a chat.
Surveyed candidates_in(const DataSurvey& data);

// Of those candidates. Null if there is only one, which is then a document or a prompt alone.
const ColumnSurvey* choose_target(const DataSurvey& data, const Surveyed& candidates);
// An InputError where the only candidate looks like what is left of prompts and answers.
void check_documents(const DataSurvey& data, const ColumnSurvey& column);
// Of the candidates that the answers leave.
Surveyed choose_inputs(const Surveyed& candidates);

}  // namespace finetune
