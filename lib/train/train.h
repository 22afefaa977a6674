#pragma once

#include "base/json.h"
#include "base/stopwatch.h"
#include "engine/placement.h"
#include "engine/setup.h"

namespace finetune {

struct TrainRequest {
  Config config;
  Machine machine;
  std::vector<std::string> command;
  fs::path directory;          // used by rank 0 alone
  bool new_directory = false;  // if `directory` exists, a number is added to its name
  bool resume = false;
  std::optional<double> max_time;  // seconds on `clock`
  Stopwatch clock;
  std::optional<std::string> metrics_port;
  // Called on rank 0 with the run's directory, once description.json is written and metrics.jsonl will only grow.
  std::function<void(const fs::path&)> started;
};

struct TrainResult {
  OrderedJson summary;  // on rank 0
  int exit_code = 0;
  bool complete = false;  // as opposed to interrupted
};

// One rank's part in a run, from opening its device to the summary.
TrainResult train(const TrainRequest& request, const World& world, BaseCache& bases);

}  // namespace finetune
