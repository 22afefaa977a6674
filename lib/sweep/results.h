#pragma once

#include "report/table.h"
#include "sweep/space.h"
#include "sweep/sweep_directory.h"

namespace finetune {

// How the trials have ended so far, the best first.
class SweepResults {
 public:
  struct Trial {
    size_t index;
    OrderedJson line;  // its summary, or its status and error; and its parameters
    std::optional<double> score;
  };

  SweepResults(const SearchSpace& space, const SweepDirectory& directory);

  static OrderedJson line_of(const SearchSpace& space, const SweepDirectory& directory, size_t index);

  const std::vector<Trial>& ranked() const { return trials_; }
  // Whether there is a best trial. Scores over different tokens are shown, but not ranked.
  bool has_best() const { return comparable_ && trials_.front().score; }
  bool comparable() const { return comparable_; }
  size_t count(const std::string& status) const;
  TextRows table() const;
  // hyperopt_statistics.json, results.csv, best_config.yaml and report.html.
  void write() const;

 private:
  void write_statistics() const;
  void write_report() const;

  const SearchSpace& space_;
  const SweepDirectory& directory_;
  std::string split_;
  bool comparable_ = true;
  std::vector<Trial> trials_;
};

}  // namespace finetune
