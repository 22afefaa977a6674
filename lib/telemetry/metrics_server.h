#pragma once

#include <map>
#include <mutex>
#include <string>

#include "telemetry/http_listener.h"

namespace finetune {

// Serves gauges at /metrics in Prometheus' text format, from threads of its own.
class MetricsServer final : private HttpHandler {
 public:
  using Labels = std::map<std::string, std::string>;

  // "9400" listens on loopback; "0.0.0.0:9400" or "[::]:9400" on that address. Port 0 takes a free one.
  // Bad text is a ConfigError, and a port in use a MachineError.
  explicit MetricsServer(const std::string& endpoint);

  int port() const { return listener_.port(); }
  // Thread-safe. For example set("finetune_gpu_memory_bytes", "Memory in use.", 1e9, {{"rank", "0"}}).
  void set(const std::string& name, const std::string& help, double value, const Labels& labels = {});

 private:
  struct Gauge {
    std::string help;
    std::map<Labels, double> values;
  };

  void screen(const HttpRequest& request) override;
  HttpResponse answer(const HttpRequest& request) override;
  HttpResponse refuse(const HttpRequest& request, const std::exception_ptr& failure) override;

  std::mutex mutex_;
  std::map<std::string, Gauge> gauges_;
  HttpListener listener_;  // last, as its threads use the others
};

}  // namespace finetune
