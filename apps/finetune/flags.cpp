#include "flags.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "base/files.h"
#include "base/json.h"
#include "base/strings.h"
#include "flag_values.h"

namespace finetune {
namespace {

using enum Command;
using Text = const std::string&;

constexpr int kMostRanks = 65536;
constexpr int kMostInt = std::numeric_limits<int>::max();

template <typename Field>
Flag::Apply store(Field Options::*field) {
  return [field](Options& options, Text value) {
    if (value.empty()) throw ConfigError("is empty. Give a name or a path.");
    options.*field = value;
  };
}

// Before any other override, so that only the file's value goes.
void unset_in_file(Options& options, Text key) {
  options.config.overrides.insert(options.config.overrides.begin(), {key, "null", "the command line"});
}

// A flag that stands for a config key.
Flag key_flag(const std::vector<std::string>& names, Text value_name, Text key, Text help) {
  return {names, value_name, help, [=](Options& options, Text value) {
            options.config.overrides.push_back({key, value, names[0], true});
          }};
}

// One that names data, and displaces the file's `rival` key. Given again, it adds to what it named before.
Flag data_flag(Text key, Text help, Text rival = {}) {
  const std::string name = "--" + key;
  return {{name}, "PATH", help, [=](Options& options, Text path) {
            if (!rival.empty()) unset_in_file(options, rival);
            Paths& paths = options.named_data[key];
            paths.push_back(path);
            const bool alone = paths.size() == 1;
            options.config.overrides.push_back({key, alone ? path : dump_json(paths), name, alone});
          }};
}

// A flag of Ludwig's that changes nothing here.
Flag noted_flag(const std::vector<std::string>& names, Text value_name, Text reason) {
  return {names, value_name, "", [=](Options& options, Text) {
            options.config.notes.push_back(fmt::format("{}: no effect here; {}.", names[0], reason));
          }};
}

void add_override(Options& options, Text assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos || trim(assignment.substr(equals + 1)).empty()) {
    throw ConfigError("must be KEY=VALUE, such as trainer.epochs=3, not `{}`. The value null removes a key.",
                      assignment);
  }
  options.config.overrides.push_back(
      {std::string(trim(assignment.substr(0, equals))), assignment.substr(equals + 1), "--set"});
}

void add_cell(Options& options, Text assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos || equals == 0) throw ConfigError("must be NAME=TEXT, not `{}`.", assignment);
  if (!options.columns.emplace(assignment.substr(0, equals), assignment.substr(equals + 1)).second)
    throw ConfigError("names `{}` twice. Give each column once.", assignment.substr(0, equals));
}

void check_data_format(Options& options, Text format) {
  const std::vector<std::string> readable = {"auto", "csv", "tsv", "json", "jsonl", "parquet", "feather", "arrow"};
  if (std::ranges::count(readable, ascii_lower(format)) == 0) {
    throw ConfigError("`{}` cannot be read. Save the data as CSV, TSV, JSON, JSON Lines, Parquet or Feather.", format);
  }
  if (format != "auto") options.config.notes.emplace_back("--data_format: no effect here; the format is detected.");
}

void choose_device(Options& options, Text name) {
  options.device = parse_device(name);
  if (options.device != DeviceChoice::Auto) options.config.overrides.push_back({"trainer.use_gpu", "null", "--device"});
}

void add_gpus(Options& options, Text list) {
  if (list == "-1") {  // Ludwig's way to say none
    choose_device(options, "cpu");
    return;
  }
  for (Text item : split(list, ',')) {
    const int gpu = parse_integer(item, 0, kMostRanks);
    if (std::ranges::count(options.gpus, gpu) > 0) throw ConfigError("names GPU {} twice. Name each once.", gpu);
    options.gpus.push_back(gpu);
  }
}

void resume_from(Options& options, Text directory) {
  if (options.run_directory.value_or(directory) != directory) {
    throw ConfigError("differs from --run_directory. Give only one of them.");
  }
  store (&Options::run_directory)(options, directory);
  options.resume = true;
}

// Ludwig takes a run's `model` folder; the run itself and the adapter's own folder work too.
void start_from(Options& options, Text directory) {
  fs::path adapter = directory;
  for (const char* inner : {"model", "model_weights"}) {
    if (fs::is_directory(adapter / inner)) adapter /= inner;
  }
  options.config.overrides.push_back({"adapter.pretrained_adapter_weights", adapter, "--model_load_path", true});
}

std::vector<Flag> config_flags() {
  return {
      {{"--config", "-c"}, "FILE", "The YAML config", [](Options& o, Text file) { o.config.file = file; }},
      {{"--config_str", "-cs"}, "YAML", "The config itself", [](Options& o, Text text) { o.config.text = text; }},
  };
}

std::vector<Flag> setting_flags() {
  return {
      {{"--set"}, "KEY=VALUE", "Override a key; repeatable. VALUE is YAML, and null removes the key", add_override},
      {{"--allow_unknown_keys"},
       "",
       "Only warn of unknown keys, and in `init --from` of those that cannot be carried over",
       [](Options& o, Text) { o.config.allow_unknown_keys = true; }},
      key_flag({"--base_model"}, "NAME", "base_model", "The model to adapt: a folder or a Hugging Face id"),
      data_flag("dataset", "Data to split into training, validation and test rows; repeatable, like the next three",
                "training_set"),
      data_flag("training_set", "Training rows, in place of --dataset", "dataset"),
      data_flag("validation_set", "Validation rows"),
      data_flag("test_set", "Test rows"),
      key_flag({"--random_seed", "-rs"}, "N", "random_seed", "The seed (42)"),
      key_flag({"--backend", "-b"}, "TYPE", "backend.type", "local, fsdp or pipeline"),
      {{"--gpu_memory_limit", "-gml"},
       "SIZE",
       "Memory to use on each GPU: a size such as 15GiB, or a fraction",
       [](Options& o, Text size) {
         for (const char* key : {"trainer.memory_limit", "trainer.memory_fraction"}) unset_in_file(o, key);
         o.config.overrides.push_back(parse_memory_limit(size));
       }},
      {{"--model_load_path", "-mlp"}, "DIR", "Start from this earlier run's adapter", start_from},
      {{"--data_format"}, "FORMAT", "", check_data_format},
      noted_flag({"--training_set_metadata"}, "FILE", "the model's tokenizer is all that is needed"),
      noted_flag({"--disable_parallel_threads", "-dpt"}, "", "trainer.deterministic makes a run repeat"),
      noted_flag({"--skip_save_processed_input", "-sspi"}, "", "nothing is written beside the data"),
      noted_flag({"--skip_save_training_description", "-sstd"}, "", "description.json is always written"),
      noted_flag({"--skip_save_training_statistics", "-ssts"}, "", "training_statistics.json is always written"),
      noted_flag({"--skip_save_model", "-ssm"}, "", "the adapter is always saved"),
      noted_flag({"--skip_save_progress", "-ssp"}, "", "checkpoints are always saved"),
      noted_flag({"--skip_save_log", "-ssl"}, "", "TensorBoard's events are always written"),
  };
}

std::vector<Flag> device_flags() {
  return {
      {{"--device"}, "NAME", "auto, cuda or cpu", choose_device},
      {{"--gpus", "-g"}, "0,1", "Use only these GPUs", add_gpus},
      {{"--nproc", "--nproc_per_node"},
       "N|auto",
       "Processes on this machine (auto: one per GPU, or 1)",
       [](Options& o, Text count) { o.launch.nproc = parse_count_or("auto", count, kMostRanks); }},
      {{"--nnodes"},
       "N",
       "Machines in the run",
       [](Options& o, Text count) { o.launch.nnodes = parse_integer(count, 1, kMostRanks); }},
      {{"--node_rank"},
       "N",
       "This machine's number, from 0",
       [](Options& o, Text rank) { o.launch.node_rank = parse_integer(rank, 0, kMostRanks); }},
      {{"--master_addr"},
       "HOST",
       "The address of machine 0",
       [](Options& o, Text host) { o.launch.master_addr = host; }},
      {{"--master_port"},
       "PORT",
       "The port at which the ranks meet",
       [](Options& o, Text port) { o.launch.master_port = parse_integer(port, 0, 65535); }},
      {{"--stall_timeout"},
       "TIME",
       fmt::format("End the run when a rank stalls this long ({} s)", kDefaultStallTimeout),
       [](Options& o, Text time) { o.launch.stall_timeout = parse_duration(time); }},
  };
}

std::vector<Flag> run_flags() {
  return {
      {{"--output_directory"}, "DIR", "Where runs go (results)", store(&Options::output_directory)},
      {{"--experiment_name"},
       "NAME",
       "Runs are named EXPERIMENT_MODEL. Default: experiment, or for a sweep hyperopt",
       store(&Options::experiment_name)},
      {{"--model_name"}, "NAME", "MODEL in that name. Default: run", store(&Options::model_name)},
      {{"--run_directory"}, "DIR", "Use exactly this directory", store(&Options::run_directory)},
      {{"--resume"},
       "",
       "Continue from the last checkpoint in --run_directory, if it has one",
       [](Options& o, Text) { o.resume = true; }},
      {{"--model_resume_path", "-mrp"}, "DIR", "--run_directory DIR --resume", resume_from},
      {{"--max_restarts"},
       "N",
       "Restart from the last checkpoint after a failure, up to N times",
       [](Options& o, Text count) { o.launch.max_restarts = parse_integer(count, 0, kMostInt); }},
      {{"--max_time"},
       "TIME",
       "Save and stop after this long: seconds, 90m, 2h or H:MM:SS",
       [](Options& o, Text time) { o.max_time = parse_duration(time); }},
      {{"--metrics_port"},
       "[ADDRESS:]PORT",
       "Serve Prometheus metrics, on loopback unless an address is given",
       [](Options& o, Text endpoint) { o.metrics_port = endpoint; }},
      {{"--mlflow"},
       "",
       "Log parameters, metrics and the report to MLFLOW_TRACKING_URI",
       [](Options& o, Text) { o.mlflow = true; }},
  };
}

Flag switch_flag(const std::vector<std::string>& names, Text help, bool Options::*field) {
  return {names, "", help, [field](Options& options, Text) { options.*field = true; }};
}

// Ludwig's: a JSON object whose keys replace the run's.
void set_generation(Options& options, Text object) {
  const Json values = Json::parse(object, nullptr, /*allow_exceptions=*/false);
  if (!values.is_object()) throw ConfigError(R"(must be a JSON object, such as '{{"temperature": 0.7}}'.)");
  for (const auto& [key, value] : values.items())
    options.config.overrides.push_back({"generation." + key, value.dump(), "--generation_config"});
}

std::vector<Flag> reward_flags() {
  return {
      {{"--reward_command"},
       "CMD",
       "For grpo and ppo: a program that reads each answer as a line of JSON, and writes its reward",
       [](Options& o, Text command) { o.config.reward_command.command = command; }},
      {{"--reward_timeout"},
       "TIME",
       fmt::format("Stop the run when that is silent this long ({} s)", RewardCommandConfig().timeout),
       [](Options& o, Text time) { o.config.reward_command.timeout = parse_duration(time); }},
  };
}

std::vector<Flag> serving_flags() {
  const ServeSettings usual;
  return {
      {{"--host", "-H"},
       "ADDRESS",
       fmt::format("Where to listen ({})", usual.host),
       [](Options& o, Text host) { o.serving.host = host; }},
      {{"--port", "-p"},
       "PORT",
       fmt::format("The port ({}); 0 takes a free one", usual.port),
       [](Options& o, Text port) { o.serving.port = parse_integer(port, 0, 65535); }},
      {{"--no_auth"},
       "",
       "Listen beyond loopback without FINETUNE_API_KEY",
       [](Options& o, Text) { o.serving.no_auth = true; }},
      {{"--allow_host"},
       "NAME",
       "Without a key, also answer requests that are addressed to this name; repeatable",
       [](Options& o, Text name) { o.serving.allowed_hosts.push_back(name); }},
      {{"--allow_origin"},
       "URL",
       "Let pages from this origin, such as http://localhost:3000, call from a browser; repeatable",
       [](Options& o, Text origin) { o.serving.allowed_origins.push_back(origin); }},
      {{"--max_requests"},
       "N",
       fmt::format("The most requests that are being answered or wait ({})", usual.max_requests),
       [](Options& o, Text count) { o.serving.max_requests = parse_integer(count, 1, 4096); }},
  };
}

Flag length_flag() {
  return {{"--max_length"},
          "N",
          fmt::format("The most tokens of a prompt and its answer. For serve: {}, or the context if that is less. For "
                      "validate: plans for rows of this length, with no data",
                      ServeSettings().max_length),
          [](Options& o, Text count) {
            o.serving.max_length = parse_integer(count, 2, kMostInt);
            if (o.command != Validate) return;
            o.plan = true;
            o.max_length = o.serving.max_length;
            o.config.overrides.push_back({"preprocessing.global_max_sequence_length", count, "--max_length"});
          }};
}

std::vector<Flag> plan_flags() {
  return {switch_flag({"--plan"}, "Read the model's config.json and the data too, and print the memory plan",
                      &Options::plan),
          {{"--gpu"},
           "NAME",
           "Plan for this card, such as T4 or H100, in place of this machine's. --nproc gives their number",
           [](Options& o, Text name) {
             if (o.command != Validate) return;
             o.plan = true;
             o.card = find_card(name);
           }}};
}

std::vector<Flag> init_flags() {
  return {{{"--from"}, "FILE", "Translate this Axolotl or LLaMA-Factory config", store(&Options::translated)},
          {{"--input"},
           "COLUMN",
           "A column that the model reads; repeatable",
           [](Options& o, Text name) { o.inputs.push_back(name); }},
          {{"--target"}, "COLUMN", "The column that the model learns to write", store(&Options::target)}};
}

std::vector<Flag> result_flags() {
  return {
      {{"--output"},
       "PATH",
       "Where the result goes: the export, the answers as CSV or as NAME.jsonl, the config or the page",
       store(&Options::output)},
      switch_flag({"--overwrite", "--force"}, "Replace what is at --output", &Options::overwrite),
  };
}

std::vector<Flag> split_flags() {
  return {
      {{"--split", "-s"},
       "NAME",
       "train, validation, test or full; only train has rows that were trained on. Default: full with --dataset, else "
       "test if there is one, else validation",
       [](Options& o, Text name) { o.split = parse_split(name); }},
  };
}

std::vector<Flag> generation_flags() {
  return {
      {{"--batch_size", "-bs"},
       "N",
       "The most rows answered at once (128)",
       [](Options& o, Text count) { o.batch_size = parse_integer(count, 1, kMostRanks); }},
      {{"--generation_config", "-gc"}, "JSON", "Keys of `generation`, in place of the run's", set_generation},
  };
}

std::vector<Flag> export_flags() {
  return {
      {{"--format"},
       "NAME",
       "merged, nf4, gguf or gguf-adapter",
       [](Options& o, Text name) { o.format = parse_format(name); }},
      {{"--dtype"},
       "TYPE",
       "float32, float16 or bfloat16; for gguf also q8_0, or llama-quantize's q4_k_m and the like. Default: the base's "
       "(for gguf, float16), or float32 if that loses the adapter's change",
       [](Options& o, Text name) {
         o.llama_type = parse_llama_type(name);
         o.dtype = o.llama_type ? std::nullopt : std::optional(parse_stored_type(name));
       }},
      {{"--merge_into"},
       "WEIGHTS",
       "trained: the base as training held it, quantised if it was; or original: its 16-bit weights. Default: trained, "
       "unless quantising then loses the adapter's change",
       [](Options& o, Text name) { o.into_original = parse_is_original(name); }},
  };
}

std::vector<Flag> output_flags() {
  return {
      {{"--json"},
       "",
       "Print results as JSON, and nothing else on standard output",
       [](Options& o, Text) { o.json = true; }},
      {{"--logging_level", "-l"},
       "LEVEL",
       "info, warning or error",
       [](Options& o, Text level) { o.log_level = parse_log_level(level); }},
  };
}

}  // namespace

std::vector<FlagGroup> flag_groups() {
  const Flag rows = {
      {"--rows"}, "N|all", "Use only the first N rows. Default: 3 in a preview, else all", [](Options& o, Text count) {
        o.rows = parse_count_or("all", count, kMostInt);
      }};
  const Flag grid = {{"--grid"}, "KEY=A,B", "Try each of these values; repeatable", [](Options& o, Text values) {
                       o.grid.push_back(values);
                     }};
  const Flag model_path = {
      {"--model_path", "-m"},
      "RUN",
      "A run's directory or a checkpoint in it, a PEFT adapter's folder, or a base model. `serve` takes several",
      [](Options& o, Text path) {
        if (path.empty()) throw ConfigError("is empty. Give a name or a path.");
        o.model_paths.push_back(path);
      }};
  const Flag prompt = {{"--prompt"},
                       "TEXT",
                       "Answer this; repeatable. Without it or --dataset, each line of standard input",
                       [](Options& o, Text text) { o.prompts.push_back(text); }};
  return {
      {"Config", {Train, Validate, Preview, Download, Sweep, Evaluate, Predict, Export, Serve}, config_flags()},
      {"A new config", {Init}, init_flags()},
      {"The trained run", {Evaluate, Predict, Export, Serve, Compare}, {model_path}},
      {"Results", {Evaluate, Predict, Export, Init, Compare}, result_flags()},
      {"Serving", {Serve}, serving_flags()},
      {"Rewards", {Train, Validate, Sweep, Evaluate}, reward_flags()},
      {"Trials", {Sweep}, {grid}},
      {"Prompts",
       {Predict},
       {prompt,
        {{"--column"}, "NAME=TEXT", "A cell of the prompt, for a template of several columns; repeatable", add_cell},
        {{"--system"}, "TEXT", "A system prompt for those, on a chat run", store(&Options::system_prompt)},
        {{"--tools"}, "FILE", "And tools that it may call: a JSON list, as for OpenAI", store(&Options::tools_file)}}},
      {"Scores",
       {Evaluate},
       {switch_flag({"--generate"}, "Generate every answer too, greedily, and compare it with the expected one",
                    &Options::generate),
        switch_flag({"--no_base"}, "Score the adapter alone, in half the time", &Options::no_base)}},
      {"Rows", {Predict, Evaluate}, split_flags()},
      {"Answers", {Predict, Evaluate, Serve}, generation_flags()},
      {"Export", {Export}, export_flags()},
      {"The base alone",
       {Predict, Export},
       {switch_flag({"--no_adapter"}, "Leave the adapter out", &Options::no_adapter)}},
      {"Rows", {Preview, Evaluate, Predict}, {rows}},
      {"Settings and data",
       {Train, Validate, Preview, Download, Sweep, Evaluate, Predict, Export, Serve, Init},
       setting_flags()},
      {"Planning", {Validate}, plan_flags()},
      {"Length", {Serve, Validate}, {length_flag()}},
      {"Devices and machines", {Train, Validate, Doctor, Sweep, Evaluate, Predict, Serve}, device_flags()},
      {"The run", {Train, Sweep}, run_flags()},
      {"Output",
       {Train, Validate, Preview, Download, Doctor, Sweep, Evaluate, Predict, Export, Serve, Init, Compare},
       output_flags()},
  };
}

}  // namespace finetune
