#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/log.h"
#include "config/load.h"

namespace finetune {

enum class Command { Train, Validate, Preview, Download, Doctor };
enum class DeviceChoice { Auto, Cuda, Cpu };

struct MetricsEndpoint {
  std::string address = "127.0.0.1";  // an IPv6 address comes without its brackets
  int port = 0;
};

// The command line, as plain values. Flags that stand for a config key are among the overrides in `config`.
struct Options {
  Command command = Command::Train;
  std::vector<std::string> arguments;  // as typed, the program's name first
  ConfigSource config;
  bool json = false;
  log::Level log_level = log::Level::Info;

  DeviceChoice device = DeviceChoice::Auto;  // when it is given, trainer.use_gpu is unset
  std::vector<int> gpus;                     // empty: all that are visible
  std::optional<int> nproc;                  // no value: auto
  std::optional<int> nnodes;
  std::optional<int> node_rank;
  std::optional<std::string> master_addr;
  std::optional<int> master_port;
  int max_restarts = 0;
  std::optional<double> stall_timeout;  // seconds

  std::string output_directory = "results";
  std::string experiment_name = "experiment";
  std::string model_name = "run";
  std::optional<std::string> run_directory;
  bool resume = false;             // only with run_directory
  std::optional<double> max_time;  // seconds
  std::optional<MetricsEndpoint> metrics;

  bool plan = false;                // validate
  std::optional<int64_t> rows = 3;  // preview; no value: all
};

// No value after --help or --version, which it has answered. Bad flags are a ConfigError.
std::optional<Options> parse_options(const std::vector<std::string>& arguments);

}  // namespace finetune
