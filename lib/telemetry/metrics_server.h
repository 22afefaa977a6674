#pragma once

#include <mutex>

#include "telemetry/http_listener.h"

namespace finetune {

// The one writer of Prometheus' text format. Thread-safe. A name that ends in _total is a counter, any other a gauge.
class Metrics {
 public:
  using Labels = std::map<std::string, std::string>;

  // For example set("finetune_gpu_memory_bytes", "Memory in use.", 1e9, {{"rank", "0"}}).
  void set(const std::string& name, const std::string& help, double value, const Labels& labels = {});
  void increment(const std::string& name, const std::string& help, const Labels& labels);
  // The answer to GET /metrics.
  HttpResponse response();

 private:
  struct Metric {
    std::string help;
    std::map<Labels, double> values;
  };

  std::mutex mutex_;
  std::map<std::string, Metric> metrics_;
};

// Serves its metrics at /metrics, from threads of its own.
class MetricsServer final : public Metrics, private HttpHandler {
 public:
  // "9400" listens on loopback; "0.0.0.0:9400" or "[::]:9400" on that address. Port 0 takes a free port.
  // A malformed endpoint is a ConfigError, and a port in use a MachineError.
  explicit MetricsServer(const std::string& endpoint);

  int port() const { return listener_.port(); }

 private:
  void screen(const HttpRequest& request) override;
  HttpResponse answer(const HttpRequest& /*request*/) override { return response(); }
  HttpResponse refuse(const HttpRequest& request, const std::exception_ptr& failure) override;

  HttpListener listener_;
};

}  // namespace finetune
