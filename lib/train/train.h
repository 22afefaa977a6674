#pragma once

#include "base/json.h"
#include "base/stopwatch.h"
#include "engine/base_cache.h"
#include "engine/placement.h"

namespace finetune {

struct TrainRequest {
  Config config;
  Machine machine;
  std::vector<std::string> command;
  std::function<fs::path()> choose_directory;  // called on rank 0 alone
  bool resume = false;
  std::optional<double> max_time;  // seconds on `clock`
  Stopwatch clock;
  std::optional<std::string> metrics_port;
  // Called on rank 0 with the run's directory, once that is described and metrics.jsonl only grows.
  std::function<void(const fs::path&)> started;
};

struct TrainResult {
  OrderedJson summary;  // on rank 0
  int exit_code = 0;
  bool complete = false;  // it was not interrupted
};

// One rank's part in a run, from opening its device to the summary.
TrainResult train(const TrainRequest& request, const World& world, BaseCache& bases);

}  // namespace finetune
