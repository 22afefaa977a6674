#pragma once

#include "data/dataset.h"
#include "data/encode/encoder.h"

namespace finetune {

// With its ids checked, and its file and line added to an error.
Encoded encode_row(const RowEncoder& encoder, const Table& table, int64_t row, const ModelText& model);

// Turns rows into examples on all usable cores, and keeps count of what it dropped, cut or could not use.
class Tokenising {
 public:
  Tokenising(const Recipe& recipe, const Table& table, RowEncoder encoder)
      : recipe_(recipe), table_(table), encoder_(std::move(encoder)) {}

  NumberedExamples run(const Rows& rows);
  // For all runs so far.
  void report(Notices& notices) const;

 private:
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
  struct Count {
    Table::Tally rows;
    int64_t turns = 0;
    int64_t last_row = -1;
  };
  std::map<Remark, Count> remarks_;
  Corrections corrections_;
};

}  // namespace finetune
