#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/log.h"
#include "config/compatibility.h"
#include "config/load.h"
#include "dist/world.h"
#include "run/choices.h"
#include "serve/settings.h"

namespace finetune {

enum class Command {
  Train,
  Validate,
  Preview,
  Evaluate,
  Predict,
  Export,
  Sweep,
  Download,
  Doctor,
  Serve,
  Init,
  Compare
};

// The command line, as plain values. Flags that stand for a config key are among the overrides in `config`.
struct Options {
  Command command = Command::Train;
  std::vector<std::string> arguments;  // as typed, the program's name first
  ConfigSource config;
  std::map<std::string, Paths> named_data;  // the paths of --dataset, --training_set and so on, by config key
  bool json = false;
  log::Level log_level = log::Level::Info;

  DeviceChoice device = DeviceChoice::Auto;  // --device removes trainer.use_gpu
  std::vector<int> gpus;                     // empty: all that are visible
  LaunchOptions launch;

  std::string output_directory = "results";
  std::optional<std::string> experiment_name;
  std::string model_name = "run";
  std::optional<std::string> run_directory;
  bool resume = false;                      // only with run_directory
  std::optional<double> max_time;           // seconds
  std::optional<std::string> metrics_port;  // [ADDRESS:]PORT, which MetricsServer reads

  bool mlflow = false;

  std::optional<std::string> translated;  // init, like the next two
  std::vector<std::string> inputs;
  std::optional<std::string> target;

  bool plan = false;  // validate, like the next two
  std::optional<Card> card;
  std::optional<int64_t> max_length;
  std::optional<int64_t> rows;    // no value: all
  std::vector<std::string> grid;  // sweep

  std::vector<std::string> model_paths;  // all but `serve` and `compare` use the last
  bool no_adapter = false;
  std::optional<std::string> output;
  bool overwrite = false;

  std::optional<RowChoice::Kind> split;  // evaluate and predict, like the rest of this group
  int64_t batch_size = 128;
  bool generate = false;
  bool no_base = false;
  std::optional<int64_t> worst;
  std::optional<std::string> schema_file;
  std::optional<OrderedJson> schema;  // the file's, from read_schema_file
  std::vector<std::string> prompts;
  std::map<std::string, std::string> columns;
  std::vector<std::string> images;
  std::optional<std::string> system_prompt;
  std::optional<std::string> tools_file;

  ServeSettings serving;

  std::optional<ExportFormat> format;
  std::optional<StoredType> dtype;
  std::optional<std::string> llama_type;
  std::optional<bool> into_original;

  bool names_dataset() const { return named_data.contains("dataset"); }
};

inline DeviceChoice choose_device(const Options& options, const Config& config) {
  return config.trainer.use_gpu == false ? DeviceChoice::Cpu : options.device;
}

// As in Ludwig, a dataset that --dataset names is used whole.
inline RowChoice::Kind split_for(const Options& options) {
  return options.split.value_or(options.names_dataset() ? RowChoice::Kind::Full : RowChoice::Kind::HeldOut);
}

// Refuses an --output that cannot be written, or that exists without --overwrite.
void check_answers_file(const Options& options);

// Also sets the log level. Prints the answer to --help or --version, and then has no value. A bad flag is a
// ConfigError.
std::optional<Options> parse_options(const std::vector<std::string>& arguments);

}  // namespace finetune
