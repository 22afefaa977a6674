#include "flags.h"

#include <limits>

#include "config/kinds.h"
#include "flag_values.h"
#include "report/report.h"

namespace finetune {
namespace {

using enum Command;
using Text = const std::string&;

constexpr int kMostRanks = 65536;
constexpr int kMostInt = std::numeric_limits<int>::max();
constexpr int kLastPort = 65535;

std::string not_empty(Text value) {
  if (value.empty()) throw ConfigError("is empty. Give a name or a path.");
  return value;
}

// Stores parse(value, limits...) in the field.
template <typename Field, typename Parse = std::identity, typename... Limits>
Flag::Apply into(Field& field, Parse parse = {}, Limits... limits) {
  return [&field, parse, limits...](Text value) { field = parse(value, limits...); };
}

Flag::Apply appended_to(std::vector<std::string>& values) {
  return [&values](Text value) { values.push_back(value); };
}

Flag::Apply turns_on(bool& field) {
  return [&field](Text) { field = true; };
}

// Sets the config key for which the flag stands.
Flag::Apply sets_key(Options& o, Text key, Text flag) {
  return [&o, key, flag](Text value) { o.config.overrides.push_back({key, Node::scalar(value), flag}); };
}

// Goes before every other override, so that only the file's value is removed.
void unset_in_file(Options& o, Text key) {
  o.config.overrides.insert(o.config.overrides.begin(), {key, Node(), "the command line"});
}

// Sets a key that names data, and removes the file's `rival` key. A repeated flag adds to its earlier paths.
Flag::Apply adds_data(Options& o, Text key, Text rival = {}) {
  return [&o, key, rival](Text path) {
    if (!rival.empty()) unset_in_file(o, rival);
    Paths& paths = o.named_data[key];
    paths.push_back(path);
    o.config.overrides.push_back({key, paths.size() == 1 ? Node::scalar(path) : kinds::to_node(paths), "--" + key});
  };
}

// Binds a function that needs more of the options than one field.
Flag::Apply calls(void (*function)(Options&, Text), Options& o) {
  return [function, &o](Text value) { function(o, value); };
}

void add_override(Options& o, Text assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos || trim(assignment.substr(equals + 1)).empty()) {
    throw ConfigError("must be KEY=VALUE, such as trainer.epochs=3, not `{}`. The value null removes a key.",
                      assignment);
  }
  o.config.overrides.push_back(
      {std::string(trim(assignment.substr(0, equals))), assignment.substr(equals + 1), "--set"});
}

void add_cell(Options& o, Text assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos || equals == 0) throw ConfigError("must be NAME=TEXT, not `{}`.", assignment);
  if (!o.columns.emplace(assignment.substr(0, equals), assignment.substr(equals + 1)).second)
    throw ConfigError("names `{}` twice. Give each column once.", assignment.substr(0, equals));
}

void check_data_format(Options& o, Text format) {
  const std::vector<std::string> readable = {"auto", "csv", "tsv", "json", "jsonl", "parquet", "feather", "arrow"};
  if (std::ranges::count(readable, ascii_lower(format)) == 0) {
    throw ConfigError("`{}` cannot be read. Save the data as CSV, TSV, JSON, JSON Lines, Parquet or Feather.", format);
  }
  if (format != "auto") o.config.notes.emplace_back("--data_format: no effect here; the format is detected.");
}

void choose_device(Options& o, Text name) {
  o.device = parse_device(name);
  if (o.device != DeviceChoice::Auto) o.config.overrides.push_back({"trainer.use_gpu", Node(), "--device"});
}

void add_gpus(Options& o, Text list) {
  if (list == "-1") return choose_device(o, "cpu");  // Ludwig's spelling of "no GPU"
  for (Text item : split(list, ',')) {
    const int gpu = parse_count(item, 0, kMostRanks);
    if (std::ranges::count(o.gpus, gpu) > 0) throw ConfigError("names GPU {} twice. Name each GPU once.", gpu);
    o.gpus.push_back(gpu);
  }
}

void resume_from(Options& o, Text directory) {
  if (o.run_directory.value_or(directory) != directory) {
    throw ConfigError("differs from --run_directory. Give only one of them.");
  }
  o.run_directory = not_empty(directory);
  o.resume = true;
}

// Ludwig takes a run's `model` folder; the run's directory and the adapter's own folder work too.
void start_from(Options& o, Text directory) {
  fs::path adapter = best_run_in(directory);
  for (const char* inner : {"model", "adapter", "model_weights"}) {
    if (fs::is_directory(adapter / inner) && !fs::exists(adapter / "adapter_config.json")) adapter /= inner;
  }
  o.config.overrides.push_back({"adapter.pretrained_adapter_weights", Node::scalar(adapter), "--model_load_path"});
}

void limit_memory(Options& o, Text size) {
  for (const char* key : {"trainer.memory_limit", "trainer.memory_fraction"}) unset_in_file(o, key);
  o.config.overrides.push_back(parse_memory_limit(size));
}

void set_generation(Options& o, Text object) {
  const auto limit_depth = [](int depth, Json::parse_event_t /*event*/, const Json& /*value*/) {
    if (depth > kMaxJsonDepth) throw ConfigError("is nested more than {} levels deep. Flatten it.", kMaxJsonDepth);
    return true;
  };
  const Json values = Json::parse(object, limit_depth, /*allow_exceptions=*/false);
  if (!values.is_object()) throw ConfigError(R"(must be a JSON object, such as '{{"temperature": 0.7}}'.)");
  for (const auto& [key, value] : values.items())
    o.config.overrides.push_back({"generation." + key, kinds::to_node(value), "--generation_config"});
}

void set_max_length(Options& o, Text count) {
  o.serving.max_length = parse_count(count, 2, kMostInt);
  if (o.command != Validate) return;
  o.plan = true;
  o.max_length = o.serving.max_length;
  o.config.overrides.push_back({"preprocessing.global_max_sequence_length", Node::scalar(count), "--max_length"});
}

void plan_for_card(Options& o, Text name) {
  if (o.command != Validate) return;
  o.plan = true;
  o.card = find_card(name);
}

void choose_dtype(Options& o, Text name) {
  o.llama_type = parse_llama_type(name);
  o.dtype = o.llama_type ? std::nullopt : std::optional(parse_stored_type(name));
}

struct FlagTable {
  std::vector<FlagGroup> groups;

  void group(Text title, const std::vector<Command>& commands, bool hidden = false) {
    groups.push_back({title, commands, {}, hidden});
  }
  // Adds a flag to the last group. `names` are separated by spaces.
  void operator()(Text names, Text value_name, const Flag::Apply& apply, Text help) {
    groups.back().flags.push_back({split(names, ' '), value_name, apply, help});
  }
};

void declare_files(FlagTable& add, Options& o) {
  add.group("Config", {Train, Validate, Preview, Download, Sweep, Evaluate, Predict, Export, Serve});
  add("--config -c", "FILE", into(o.config.file), "The YAML config file");
  add("--config_str -cs", "YAML", into(o.config.text), "The config as text, in place of a file");

  add.group("A new config", {Init});
  add("--from", "FILE", into(o.translated, not_empty), "Translate this Axolotl or LLaMA-Factory config");
  add("--input", "COLUMN", appended_to(o.inputs), "A column that the model reads; repeatable");
  add("--target", "COLUMN", into(o.target, not_empty), "The column that the model learns to write");

  add.group("The trained run", {Evaluate, Predict, Export, Serve, Compare});
  const auto add_model = [&o](Text path) { o.model_paths.push_back(not_empty(path)); };
  add("--model_path -m", "RUN", add_model,
      "A run's directory or checkpoint, a sweep, a PEFT adapter's folder, or a base model. `serve` and `compare` take "
      "several");

  add.group("Results", {Evaluate, Predict, Export, Init, Compare});
  add("--output", "PATH", into(o.output, not_empty),
      "Where to write the export, the answers (CSV, or JSON Lines for NAME.jsonl), the new config or the comparison");
  add("--overwrite --force", "", turns_on(o.overwrite), "Replace what is already at --output");
}

void declare_serving(FlagTable& add, ServeSettings& serving) {
  add.group("Serving", {Serve});
  add("--host -H", "ADDRESS", into(serving.host), "The address to listen on. Default: " + serving.host);
  add("--port -p", "PORT", into(serving.port, parse_count, 0, kLastPort),
      fmt::format("The port to listen on; 0 picks a free port. Default: {}", serving.port));
  add("--no_auth", "", turns_on(serving.no_auth), "Allow an address beyond loopback without FINETUNE_API_KEY");
  add("--allow_host", "NAME", appended_to(serving.allowed_hosts),
      "Without an API key, also answer requests with this name in their Host header; repeatable");
  add("--allow_origin", "URL", appended_to(serving.allowed_origins),
      "Let web pages from this origin, such as http://localhost:3000, call the server; repeatable");
  add("--max_requests", "N", into(serving.max_requests, parse_count, 1, 4096),
      fmt::format("The most requests that may be running or waiting. Default: {}", serving.max_requests));
}

void declare_training(FlagTable& add, Options& o) {
  RewardCommandConfig& reward = o.config.reward_command;
  add.group("Rewards", {Train, Validate, Sweep, Evaluate});
  add("--reward_command", "CMD", into(reward.command),
      "A program that reads each answer as a line of JSON, and writes a line with its score");
  add("--reward_timeout", "TIME", into(reward.timeout, parse_duration),
      fmt::format("Stop the run when the reward command is silent for this long. Default: {} s", reward.timeout));

  add.group("Trials", {Sweep});
  add("--grid", "KEY=A,B", appended_to(o.grid), "Try each of these values of a config key; repeatable");
}

void declare_inference(FlagTable& add, Options& o) {
  add.group("Prompts", {Predict});
  add("--prompt", "TEXT", appended_to(o.prompts),
      "A prompt to answer; repeatable. Without --prompt or --dataset, each line of standard input is a prompt");
  add("--column", "NAME=TEXT", calls(add_cell, o),
      "One column's value, for a prompt template with several columns; repeatable");
  add("--image", "FILE", appended_to(o.images),
      "A picture to show before each prompt, or before the first typed turn; repeatable");
  add("--system", "TEXT", into(o.system_prompt, not_empty), "For a chat run: the system prompt");
  add("--tools", "FILE", into(o.tools_file, not_empty),
      "For a chat run: the tools that the model may call, as a JSON list in OpenAI's format");

  add.group("Metrics", {Evaluate});
  add("--generate", "", turns_on(o.generate),
      "Also generate every answer greedily, and score it against the expected answer");
  add("--worst", "N", into(o.worst, parse_count, 1, kMostInt),
      "Show the N worst answers, with their lines and what differs. Without --generate, the N rows with the highest "
      "loss");
  add("--no_base", "", turns_on(o.no_base), "Score only the adapter, in half the time");

  add.group("Schema", {Predict, Evaluate});
  add("--schema", "FILE", into(o.schema_file, not_empty), "Hold every answer to this JSON Schema");

  add.group("Split", {Predict, Evaluate});
  add("--split -s", "NAME", into(o.split, parse_split),
      "The rows to use: train, validation, test or full; only train has rows that were trained on. Default: full with "
      "--dataset, else test if the run has test rows, else validation");

  add.group("Generation", {Predict, Evaluate, Serve});
  add("--batch_size -bs", "N", into(o.batch_size, parse_count, 1, kMostRanks),
      fmt::format("The most answers to generate at once. Default: {}", o.batch_size));
  add("--generation_config -gc", "JSON", calls(set_generation, o),
      "A JSON object whose keys override the run's `generation` settings");

  add.group("Export", {Export});
  add("--format", "NAME", into(o.format, parse_format),
      "The format to write: merged, nf4, gguf, gguf-adapter, vllm-adapter or text-adapter");
  add("--dtype", "TYPE", calls(choose_dtype, o),
      "The weights' type: float32, float16 or bfloat16; for gguf also q8_0, or a type of llama-quantize such as "
      "q4_k_m. Default: the base's type (float16 for gguf), or float32 if rounding would lose the adapter's effect");
  add("--merge_into", "WEIGHTS", into(o.into_original, parse_is_original),
      "The weights to merge into: trained (the base as training held it, quantised or not) or original (the base's "
      "16-bit weights). Default: trained, unless quantising the result would lose the adapter's effect");

  add.group("The base alone", {Predict, Export});
  add("--no_adapter", "", turns_on(o.no_adapter), "Use the base model without the adapter");

  add.group("Rows", {Preview, Evaluate, Predict});
  add("--rows", "N|all", into(o.rows, parse_count_or, "all", kMostInt),
      "Use only the first N rows. Default: 3 for `preview`, else all");
}

void declare_settings(FlagTable& add, Options& o) {
  const std::vector commands = {Train, Validate, Preview, Download, Sweep, Evaluate, Predict, Export, Serve, Init};
  add.group("Settings and data", commands);
  add("--set", "KEY=VALUE", calls(add_override, o),
      "Override a config key; repeatable. VALUE is YAML, and null removes the key");
  add("--allow_unknown_keys", "", turns_on(o.config.allow_unknown_keys),
      "Only warn of unknown config keys, and in `init --from` of keys that cannot be translated");
  add("--base_model", "NAME", sets_key(o, "base_model", "--base_model"),
      "The model to fine-tune: a folder, a GGUF file, or a Hugging Face id such as org/name or org/name:Q4_K_M");
  add("--dataset", "PATH", adds_data(o, "dataset", "training_set"),
      "Data to split into training, validation and test rows; repeatable");
  add("--training_set", "PATH", adds_data(o, "training_set", "dataset"),
      "Training rows, in place of --dataset; repeatable");
  add("--validation_set", "PATH", adds_data(o, "validation_set"), "Validation rows; repeatable");
  add("--test_set", "PATH", adds_data(o, "test_set"), "Test rows; repeatable");
  add("--random_seed -rs", "N", sets_key(o, "random_seed", "--random_seed"), "The random seed. Default: 42");
  add("--backend -b", "TYPE", sets_key(o, "backend.type", "--backend"),
      "How the GPUs divide the work: local, fsdp or pipeline");
  add("--gpu_memory_limit -gml", "SIZE", calls(limit_memory, o),
      "The memory to use on each GPU: a size such as 15GiB, or a fraction");
  add("--model_load_path -mlp", "DIR", calls(start_from, o),
      "Go on from this earlier run, with its adapter, base, quantisation, chat template and new tokens");

  add.group("Ludwig's other flags", commands, /*hidden=*/true);
  const auto add_idle = [&](Text names, Text value_name, Text reason) {
    const std::string note = fmt::format("{}: no effect here; {}.", split(names, ' ')[0], reason);
    add(
        names, value_name, [&o, note](Text) { o.config.notes.push_back(note); }, "No effect: " + reason);
  };
  add("--data_format", "FORMAT", calls(check_data_format, o),
      "No effect: the format is detected. A format that cannot be read is an error");
  add_idle("--training_set_metadata", "FILE", "the model's tokenizer is all that is needed");
  add_idle("--disable_parallel_threads -dpt", "", "trainer.deterministic makes a run reproducible");
  add_idle("--skip_save_processed_input -sspi", "", "nothing is written beside the data");
  add_idle("--skip_save_training_description -sstd", "", "description.json is always written");
  add_idle("--skip_save_training_statistics -ssts", "", "training_statistics.json is always written");
  add_idle("--skip_save_model -ssm", "", "the adapter is always saved");
  add_idle("--skip_save_progress -ssp", "", "checkpoints are always saved");
  add_idle("--skip_save_log -ssl", "", "TensorBoard's events are always written");
}

void declare_hardware(FlagTable& add, Options& o) {
  add.group("Planning", {Validate});
  add("--plan", "", turns_on(o.plan), "Also read the model's config.json and the data, and print the memory plan");
  add("--gpu", "NAME", calls(plan_for_card, o),
      "Plan for this card, such as T4, H100 or 24GB, in place of this machine's GPUs. --nproc gives the number of "
      "cards");

  add.group("Length", {Serve, Validate});
  add("--max_length", "N", calls(set_max_length, o),
      fmt::format("The most tokens in a prompt and its answer. Default for `serve`: {}, or the context length if that "
                  "is less. `validate` plans for rows of this length, and reads no data",
                  o.serving.max_length));

  LaunchOptions& launch = o.launch;
  add.group("Devices and machines", {Train, Validate, Doctor, Sweep, Evaluate, Predict, Serve});
  add("--device", "NAME", calls(choose_device, o), "The device to run on: auto, cuda or cpu");
  add("--gpus -g", "0,1", calls(add_gpus, o), "Use only these GPUs");
  add("--nproc --nproc_per_node", "N|auto", into(launch.nproc, parse_count_or, "auto", kMostRanks),
      "The number of ranks (processes) on this machine; auto means one per GPU, or 1 on a CPU");
  add("--nnodes", "N", into(launch.nnodes, parse_count, 1, kMostRanks), "The number of machines in the run");
  add("--node_rank", "N", into(launch.node_rank, parse_count, 0, kMostRanks), "This machine's number, from 0");
  add("--master_addr", "HOST", into(launch.master_addr), "The address of machine 0");
  add("--master_port", "PORT", into(launch.master_port, parse_count, 0, kLastPort),
      "The port on machine 0 that the ranks connect to");
  add("--stall_timeout", "TIME", into(launch.stall_timeout, parse_duration),
      fmt::format("End the run when a rank stalls for this long. Default: {} s", kDefaultStallTimeout));
}

void declare_run(FlagTable& add, Options& o) {
  add.group("The run", {Train, Sweep});
  add("--output_directory", "DIR", into(o.output_directory, not_empty), "The folder for new runs. Default: results");
  add("--experiment_name", "NAME", into(o.experiment_name, not_empty),
      "The first part of a run's name, EXPERIMENT_MODEL. Default: experiment, or hyperopt for a sweep");
  add("--model_name", "NAME", into(o.model_name, not_empty), "The second part of a run's name. Default: run");
  add("--run_directory", "DIR", into(o.run_directory, not_empty), "Write the run to exactly this directory");
  add("--resume", "", turns_on(o.resume), "Continue from the last checkpoint in --run_directory, if there is one");
  add("--model_resume_path -mrp", "DIR", calls(resume_from, o), "Short for `--run_directory DIR --resume`");
  add("--max_restarts", "N", into(o.launch.max_restarts, parse_count, 0, kMostInt),
      "Restart from the last checkpoint after a failure, up to N times");
  add("--max_time", "TIME", into(o.max_time, parse_duration),
      "Save a checkpoint and stop after this long: seconds, 90m, 2h or H:MM:SS");
  add("--metrics_port", "[ADDRESS:]PORT", into(o.metrics_port),
      "Serve Prometheus metrics, on loopback unless an address is given");
  add("--mlflow", "", turns_on(o.mlflow), "Log the parameters, the metrics and the report to MLFLOW_TRACKING_URI");
}

}  // namespace

std::vector<FlagGroup> flag_groups(Options& options) {
  FlagTable add;
  declare_files(add, options);
  declare_serving(add, options.serving);
  declare_training(add, options);
  declare_inference(add, options);
  declare_settings(add, options);
  declare_hardware(add, options);
  declare_run(add, options);
  add.group("Output",
            {Train, Validate, Preview, Download, Doctor, Sweep, Evaluate, Predict, Export, Serve, Init, Compare});
  add("--json", "", turns_on(options.json), "Print the results as JSON, and nothing else on standard output");
  add("--logging_level -l", "LEVEL", into(options.log_level, parse_log_level),
      "The least severe messages to print: info, warning or error");
  return add.groups;
}

}  // namespace finetune
