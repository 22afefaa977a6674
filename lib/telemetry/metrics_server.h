#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

namespace httplib {
class Server;
}

namespace finetune {

// Serves gauges at /metrics in Prometheus' text format, from a thread of its own.
class MetricsServer {
 public:
  using Labels = std::map<std::string, std::string>;

  // "9400" listens on loopback; "0.0.0.0:9400" or "[::]:9400" on that address. Port 0 takes a free one.
  // Bad text is a ConfigError, and a port in use a MachineError.
  explicit MetricsServer(const std::string& endpoint);
  ~MetricsServer();

  int port() const { return port_; }
  // Thread-safe. For example set("finetune_gpu_memory_bytes", "Memory in use.", 1e9, {{"rank", "0"}}).
  void set(const std::string& name, const std::string& help, double value, const Labels& labels = {});

 private:
  struct Gauge {
    std::string help;
    std::map<Labels, double> values;
  };

  std::string render();

  std::unique_ptr<httplib::Server> server_;
  int port_;
  std::mutex mutex_;
  std::map<std::string, Gauge> gauges_;
  std::jthread thread_;
};

}  // namespace finetune
