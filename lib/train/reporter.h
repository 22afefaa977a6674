#pragma once

#include "base/log.h"
#include "report/report.h"
#include "run/checkpoints.h"
#include "telemetry/metrics_server.h"

namespace finetune {

struct StepReport {
  int64_t step;  // counted from 1, as is the epoch
  int64_t epoch;
  double loss;
  double grad_norm;
  double learning_rate;
  int64_t tokens;
  int64_t computed_tokens;
  double seconds;
  int64_t peak_memory;
  Json metrics;  // the objective's
};

// One rank's reading of its GPU. A negative value is unknown.
struct GpuReading {
  int utilization_percent = -1;
  int64_t memory_bytes = -1;
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(GpuReading, utilization_percent, memory_bytes)
};

// Reports a run's progress: in metrics.jsonl, on the terminal, and to TensorBoard and Prometheus.
class Reporter {
 public:
  // Cuts metrics.jsonl back to where `state` was saved. `server` may be null.
  Reporter(const fs::path& run, const TrainingState& state, int64_t steps, MetricsServer* server);

  void step(const StepReport& report);
  // Unless the training set was `measured`, its loss is a running mean, and gets no event.
  void evaluation(const Evaluation& evaluation, bool measured, bool best);
  void gpus(int64_t step, const std::vector<GpuReading>& by_rank);

  // Makes metrics.jsonl durable, and returns its length.
  int64_t sync();

 private:
  void append(OrderedJson event, const Json& metrics = Json::object());
  void gauge(const char* name, const char* help, double value, const MetricsServer::Labels& labels = {});

  fs::path path_;
  AppendedFile metrics_;
  std::optional<TensorBoardLog> tensorboard_;
  ProgressBar progress_;
  int64_t steps_;
  MetricsServer* server_;
  std::optional<Stopwatch> since_gpus_logged_;
};

}  // namespace finetune
