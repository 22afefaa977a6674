#pragma once

#include "data/dataset.h"
#include "data/encoder.h"

namespace finetune {

// Turns rows into examples on all usable cores, and keeps count of what it dropped or cut.
class Tokenising {
 public:
  Tokenising(const Recipe& recipe, const Table& table, RowEncoder encoder)
      : recipe_(recipe), table_(table), encoder_(std::move(encoder)) {}

  NumberedExamples run(const Rows& rows);
  // For all runs so far.
  void report(Notices& notices) const;

 private:
  Encoded encode(int64_t row) const;
  // Says whether the row is kept.
  bool count(int64_t row, const Encoded& encoded);

  const Recipe& recipe_;
  const Table& table_;
  RowEncoder encoder_;
  Rows prompt_cut_;
  Rows target_cut_;
  Rows target_empty_;
  Rows cut_away_;
  Rows unlabelled_;
};

}  // namespace finetune
