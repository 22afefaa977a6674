#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/log.h"
#include "config/compatibility.h"
#include "config/load.h"
#include "dist/world.h"

namespace finetune {

enum class Command { Train, Validate, Preview, Download, Doctor };

// The command line, as plain values. Flags that stand for a config key are among the overrides in `config`.
struct Options {
  Command command = Command::Train;
  std::vector<std::string> arguments;  // as typed, the program's name first
  ConfigSource config;
  bool json = false;
  log::Level log_level = log::Level::Info;

  DeviceChoice device = DeviceChoice::Auto;  // when it is given, trainer.use_gpu is unset
  std::vector<int> gpus;                     // empty: all that are visible
  LaunchOptions launch;

  std::string output_directory = "results";
  std::string experiment_name = "experiment";
  std::string model_name = "run";
  std::optional<std::string> run_directory;
  bool resume = false;                      // only with run_directory
  std::optional<double> max_time;           // seconds
  std::optional<std::string> metrics_port;  // [ADDRESS:]PORT, which MetricsServer reads

  bool plan = false;                // validate
  std::optional<int64_t> rows = 3;  // preview; no value: all
};

inline DeviceChoice choose_device(const Options& options, const Config& config) {
  return config.trainer.use_gpu == false ? DeviceChoice::Cpu : options.device;
}

// Also sets the log level. No value after --help or --version, which it has answered. Bad flags are a ConfigError.
std::optional<Options> parse_options(const std::vector<std::string>& arguments);

}  // namespace finetune
