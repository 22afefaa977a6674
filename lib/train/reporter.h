#pragma once

#include "base/progress.h"
#include "report/tensorboard.h"
#include "run/state.h"
#include "telemetry/metrics_server.h"
#include "telemetry/nvml.h"

namespace finetune {

struct UpdateReport {
  int64_t update;  // counted from 1
  int64_t epoch;   // likewise
  double loss;
  double grad_norm;
  double learning_rate;
  int64_t tokens;
  int64_t computed_tokens;
  double seconds;
  int64_t peak_memory;
  Json metrics;  // the objective's
};

// Tells of a run as it goes: in metrics.jsonl, on the terminal, and to TensorBoard and Prometheus.
class Reporter {
 public:
  // Cuts metrics.jsonl back to where `state` was saved. `server` may be null.
  Reporter(const fs::path& run, const TrainingState& state, int64_t updates, MetricsServer* server);

  void update(const UpdateReport& report);
  // Unless it was `measured`, the training loss is a running mean and gets no event.
  void evaluation(const Evaluation& evaluation, bool measured, bool best);
  void gpus(int64_t update, const std::vector<std::optional<GpuUsage>>& by_rank);

  // Makes metrics.jsonl durable, and gives its length.
  int64_t sync();

 private:
  void append(OrderedJson event, const Json& metrics = Json::object());
  void gauge(const char* name, const char* help, double value, const MetricsServer::Labels& labels = {});

  fs::path path_;
  AppendedFile metrics_;
  std::optional<TensorBoardLog> tensorboard_;
  ProgressBar progress_;
  int64_t updates_;
  MetricsServer* server_;
  std::optional<Stopwatch> since_gpus_logged_;
};

// Ludwig's training_statistics.json.
OrderedJson training_statistics(const TrainingState& state, const std::string& output_name);

}  // namespace finetune
