#pragma once

#include "starter/columns.h"

// Tells the columns of pictures from those of text.
namespace finetune {

// Counts one of the column's first cells. `file` is the data file, where relative paths start.
void survey_picture(std::string_view cell, const fs::path& file, ColumnSurvey& column);

// The columns whose pictures exist. Failing those, the columns that are named like pictures, so that the rows' errors
// will say what is missing.
Surveyed picture_columns_in(const DataSurvey& data);

// The answer in a table whose only other candidate is that column. Null if the column asks something.
const ColumnSurvey* answer_to_picture(const ColumnSurvey& column);

}  // namespace finetune
