#pragma once

#include <span>

#include "track/mlflow_client.h"

namespace finetune {

// The MLflow run that mirrors the directory of a run or a sweep. How far it has got is kept there, in mlflow.json, so
// that a resumed run continues it, and what a tracker missed while it was down is sent later.
class MlflowRun {
 public:
  // `experiment` is --experiment_name.
  MlflowRun(MlflowClient& client, fs::path directory, std::optional<std::string> experiment)
      : client_(client), directory_(std::move(directory)), experiment_(std::move(experiment)) {}

  // Sends what is new. After a TrackerFault it may be called again.
  void catch_up();
  // `status` is FINISHED, FAILED or KILLED. It is sent after the summary and the report, so a run that has it is whole.
  void finish(const std::string& status);
  // Whether the server has the run, with that status.
  bool has_ended(const std::string& status);

 private:
  Json read_state() const;
  Json info_of(const Json& state);
  void open();
  void create();
  void send_parameters();
  std::vector<std::string> send_accepted(std::span<const Json> parameters);
  void send_metrics();
  void send_results();
  void send(const char* kind, const Json& items);
  void post(const std::string& method, Json body);
  void save() const;

  MlflowClient& client_;
  fs::path directory_;
  std::optional<std::string> experiment_;
  Json state_;          // mlflow.json, once the run is open
  int64_t offset_ = 0;  // bytes of metrics.jsonl that have been looked at
};

}  // namespace finetune
