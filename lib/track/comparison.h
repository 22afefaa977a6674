#pragma once

#include "report/report.h"

namespace finetune {

// Some runs side by side.
class RunComparison {
 public:
  // A path that is not a run's directory is an InputError.
  explicit RunComparison(const std::vector<std::string>& paths);

  TextRows settings() const { return tabulate("setting", &Run::settings); }  // only the settings that differ
  TextRows scores() const { return tabulate("score", &Run::scores); }
  // Whether all runs were scored on the same tokens, so that their held-out losses compare.
  bool share_held_out_rows() const;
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
  };

  TextRows tabulate(const char* corner, OrderedJson Run::*part) const;

  std::vector<Run> runs_;
};

}  // namespace finetune
