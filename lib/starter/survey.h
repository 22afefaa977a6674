#pragma once

#include <initializer_list>
#include <set>
#include <string>
#include <vector>

#include "config/config.h"

namespace finetune {

// What a column's cells are like.
struct ColumnSurvey {
  static constexpr size_t kMostValues = 50;

  std::string name;  // as the file has it
  int64_t filled = 0;
  int64_t numbers = 0;
  size_t longest = 0;            // bytes
  bool turns = false;            // it holds conversations
  std::set<std::string> values;  // its distinct values, as far as one beyond kMostValues

  bool holds_labels() const;
  bool holds_truths() const;
};

// A first look at data whose layout is not known.
struct DataSurvey {
  explicit DataSurvey(Config config);

  // The first of these that the data has, whatever its case. Else null.
  const ColumnSurvey* find(std::initializer_list<std::string_view> names) const;

  std::string name;  // the first file's
  int64_t rows = 0;
  bool documents = false;             // each file is one
  bool named_splits = false;          // some of the files are named to be held out
  std::vector<ColumnSurvey> columns;  // in the files' order, but for those that are empty
};

}  // namespace finetune
