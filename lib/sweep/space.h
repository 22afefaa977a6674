#pragma once

#include "base/json.h"
#include "config/load.h"

namespace finetune {

// The trials of a sweep, and how they are to be run and ranked.
struct SearchSpace {
  std::vector<OrderedJson> trials;  // each maps dotted keys to values
  bool minimise = true;
  std::string metric = "loss";       // or perplexity
  std::optional<std::string> split;  // unset: validation, or training where no rows are held out
  std::optional<int64_t> most_at_once;
  std::optional<double> time_budget;  // seconds
  int64_t seed = 0;                   // the config's own random_seed
};

// From the `hyperopt` section, with each KEY=A,B of `grid` as one more grid. The same seed draws the same trials.
// A ConfigError lists every problem.
SearchSpace read_space(const ConfigSource& source, const std::vector<std::string>& grid);

}  // namespace finetune
