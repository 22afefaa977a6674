#pragma once

#include <map>
#include <string>
#include <vector>

#include "config/config.h"

namespace finetune {

// What a column's cells are like.
struct ColumnSurvey {
  static constexpr size_t kMostValues = 50;

  std::string name;     // as the file has it
  bool nested = false;  // a field inside another column
  int64_t filled = 0;
  int64_t numbers = 0;
  int64_t dates = 0;                      // and times
  size_t longest = 0;                     // bytes
  std::string sample;                     // the start of its first cell
  bool turns = false;                     // it holds lists of turns,
  bool asks = false;                      // which start before an answer,
  bool answers = false;                   // and end with one
  std::map<std::string, int64_t> values;  // with their rows, as far as one beyond kMostValues

  bool holds_labels() const;
  bool holds_truths() const;
};

// A first look at data whose layout is not known.
struct DataSurvey {
  // `named` are columns to look for, which may be fields inside others.
  explicit DataSurvey(Config config, const std::vector<std::string>& named = {});

  // The first of these that the data has, whatever its case. Else null.
  const ColumnSurvey* find(const std::vector<std::string>& names) const;

  std::string name;  // the first file's
  int64_t rows = 0;
  bool documents = false;             // each file is one
  bool named_splits = false;          // some of the files are named to be held out
  std::vector<ColumnSurvey> columns;  // in the files' order, but for those that are empty
  std::vector<ColumnSurvey> empty_columns;
};

}  // namespace finetune
