#pragma once

#include "track/mlflow_client.h"

namespace finetune {

// The MLflow run that mirrors the directory of a run or a sweep. How far it has got is kept there, in mlflow.json, so
// that a resumed run continues it, and what a tracker missed while it was down is sent later.
class MlflowRun {
 public:
  MlflowRun(MlflowClient& client, fs::path directory, std::string experiment)
      : client_(client), directory_(std::move(directory)), experiment_(std::move(experiment)) {}

  // Sends what is new. After a TrackerFault it may be called again.
  void catch_up();
  // `status` is FINISHED, FAILED or KILLED. Also sends the summary and the report.
  void finish(const std::string& status);

 private:
  void open();
  void create();
  std::string find_experiment();
  void send_parameters();
  void send_metrics();
  void send(const char* kind, const Json& items);
  void save() const;

  MlflowClient& client_;
  fs::path directory_;
  std::string experiment_;
  Json state_;          // mlflow.json, once the run is open
  int64_t offset_ = 0;  // bytes of metrics.jsonl that have been looked at
};

}  // namespace finetune
