#pragma once

#include "report/report.h"
#include "score/answer_scores.h"

namespace finetune {

// Some runs side by side.
class RunComparison {
 public:
  // A sweep stands for its trials. Any other path that is not a run's directory is an InputError.
  explicit RunComparison(const std::vector<std::string>& paths);

  TextRows settings() const { return tabulate("setting", &Run::settings); }  // only the settings that differ
  TextRows scores() const { return tabulate("score", &Run::scores); }
  // Whether all runs were scored on the same tokens, so that their held-out losses compare.
  bool share_held_out_rows() const;
  // Each later run's scores of generated answers against the first run's, with whether chance explains the difference.
  // Each table has its title.
  std::vector<std::pair<std::string, TextRows>> differences() const;
  // The runs that share no generated answers with the first.
  std::vector<std::string> unpaired() const;
  OrderedJson to_json() const;
  void write_page(const fs::path& path) const;

  // Whether write_page wrote the file.
  static bool is_page(const fs::path& path);

 private:
  struct Run {
    fs::path path;
    std::string name;
    Json held_out;
    OrderedJson settings;  // by dotted key
    OrderedJson scores;
    std::string paired_data;  // the name of the rows in `paired`
    std::vector<PairedScore> paired;
  };

  void pair_with_first();
  TextRows tabulate(const char* corner, OrderedJson Run::*part) const;

  std::vector<Run> runs_;
};

}  // namespace finetune
