#include "options.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/strings.h"
#include "flags.h"
#include "grammar/schema.h"
#include "track/tracker.h"

namespace finetune {
namespace {

std::string did_you_mean(const std::string& word, const std::vector<std::string>& candidates) {
  const auto near = nearest(word, candidates);
  return near ? fmt::format(" Did you mean {}?", *near) : "";
}

// Takes the command's name off the front, if it is there.
std::optional<CommandName> take_command(std::vector<std::string>& words) {
  if (words.empty() || words[0].starts_with('-')) return std::nullopt;
  std::vector<std::string> names;
  for (const CommandName& command : kCommands) {
    names.emplace_back(command.name);
    if (words[0] != command.name) continue;
    words.erase(words.begin());
    return command;
  }
  throw ConfigError("`{}` is not a command.{} The commands are {}; a config goes after --config.", words[0],
                    did_you_mean(words[0], names), join(names));
}

// Rewrites any spelling of a flag to the flag's first name: --max-time to --max_time, and Ludwig's -gml, which CLI11
// would read as three flags, to --gpu_memory_limit.
void respell(std::string& word, const std::vector<FlagGroup>& groups) {
  std::string name = word.substr(0, word.find('='));
  if (name.starts_with("--")) std::replace(name.begin() + 2, name.end(), '-', '_');
  for (const FlagGroup& group : groups) {
    for (const Flag& flag : group.flags) {
      if (std::ranges::count(flag.names, name) == 0) continue;
      if (flag.value_name.empty() && name.size() < word.size()) throw ConfigError("{} takes no value.", name);
      word.replace(0, name.size(), flag.names[0]);
    }
  }
}

void declare(CLI::App& app, const Flag& flag, const std::string& shown_under) {
  CLI::Option* option = app.add_option(flag.names[0], CLI::callback_t(), flag.help);
  option->type_name(flag.value_name)->expected(flag.value_name.empty() ? 0 : 1);
  option->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)->group(shown_under);
  option->allow_extra_args(flag.names[0] == "--gpus");  // Ludwig writes --gpus 0 1
}

std::string command_list() {
  std::string list = "Commands, each with its own --help:";
  for (const CommandName& command : kCommands) list += fmt::format("\n  {:<10}{}", command.name, command.summary);
  return list;
}

void refuse_leftovers(const CLI::App& app, const std::vector<std::string>& leftovers, const char* command) {
  if (leftovers.empty()) return;
  std::vector<std::string> names;
  for (const CLI::Option* option : app.get_options()) names.push_back(option->get_name());
  const std::string word = leftovers[0].substr(0, leftovers[0].find('='));
  throw ConfigError("`{}` is not a flag.{} `finetune {} --help` lists the flags.", word, did_you_mean(word, names),
                    command);
}

const std::vector<std::string>& values_of(const CLI::App& app, const Flag& flag) {
  return app.get_option(flag.names[0])->results();
}

void apply_flag(const CLI::App& app, const Flag& flag) {
  try {
    for (const std::string& value : values_of(app, flag)) flag.apply(value);
  } catch (const ConfigError& error) {
    throw ConfigError("{}: {}", flag.names[0], error.what());
  }
}

void note_idle_flags(const CLI::App& app, const FlagGroup& group, const CommandName& command) {
  if (group.serves(command.command)) return;
  for (const Flag& flag : group.flags) {
    if (values_of(app, flag).empty()) continue;
    // `train` is the default command, so another command's flag means that the user forgot that command's name.
    if (command.command == Command::Train) {
      throw ConfigError("{0} is not a flag of train. Put the command first: `finetune {1} {0}`.{2}", flag.names[0],
                        std::ranges::find(kCommands, group.commands.front(), &CommandName::command)->name,
                        flag.names[0] == "--gpu" ? " To choose GPUs, pass --gpus." : "");
    }
    log::note("{}: no effect on {}.", flag.names[0], command.name);
  }
}

void note_unused_names(const CLI::App& app, Options& options) {
  for (const char* name : {"--output_directory", "--experiment_name", "--model_name"}) {
    if (!options.run_directory || app.count(name) == 0) continue;
    options.config.notes.push_back(fmt::format("{}: does not affect the run's directory, which is given.", name));
  }
}

// A bare name that is no file, as in `--config quickstart`, means the example that is installed with the program.
void find_example(ConfigSource& config) {
  const fs::path name = config.file;
  std::error_code ignored;
  if (name.has_parent_path() || (fs::exists(name, ignored) && !fs::is_directory(name, ignored))) return;
  const fs::path prefix = fs::read_symlink("/proc/self/exe", ignored).parent_path().parent_path();
  const fs::path example = prefix / "share/finetune/configs" / (name.string() + ".yaml");
  if (fs::exists(example, ignored)) config.file = example;
}

void check_together(const Options& options) {
  const ConfigSource& config = options.config;
  const bool uses_run =
      std::ranges::count(std::array{Command::Evaluate, Command::Predict, Command::Export, Command::Serve},
                         options.command) > 0;
  if (uses_run && options.model_paths.empty()) {
    throw ConfigError(
        "no run. Pass --model_path with the directory that training printed, such as results/experiment_run.");
  }
  const bool needs_none =
      std::ranges::count(std::array{Command::Doctor, Command::Init, Command::Compare}, options.command) > 0;
  if (!uses_run && !needs_none && config.file.empty() && !config.text) {
    throw ConfigError("no config. Pass --config FILE, which `finetune init` writes, or try --config quickstart.");
  }
  if (!config.file.empty() && config.text) throw ConfigError("give --config or --config_str, not both.");
  if (options.mlflow && (options.command == Command::Train || options.command == Command::Sweep)) mlflow_uri();
  if (options.resume && !options.run_directory) {
    throw ConfigError("--resume needs --run_directory, the run to continue.");
  }
  if (options.device == DeviceChoice::Cpu && !options.gpus.empty()) {
    throw ConfigError("--gpus cannot be combined with --device cpu. Remove one of the two.");
  }
}

}  // namespace

void check_answers_file(const Options& options) {
  if (!options.output) return;
  if (fs::exists(*options.output) && (!options.overwrite || fs::is_directory(*options.output))) {
    throw ConfigError("--output: {} exists. Choose another path, or for a file pass --overwrite.", *options.output);
  }
  make_directories(fs::absolute(*options.output).parent_path());
  // Generating takes long, so find out now whether the folder can be written.
  const Staged trial(*options.output);
  write_file(trial.path(), "");
}

std::optional<Options> parse_options(const std::vector<std::string>& arguments) {
  std::vector<std::string> words(arguments.begin() + (arguments.empty() ? 0 : 1), arguments.end());
  const std::optional<CommandName> named = take_command(words);
  const CommandName command = named.value_or(kCommands[0]);
  Options options{.command = command.command, .arguments = arguments};
  const std::vector<FlagGroup> groups = flag_groups(options);

  CLI::App app(named ? command.summary : "Fine-tune a language model with LoRA or QLoRA from a Ludwig-style config",
               named ? fmt::format("finetune {}{}", command.name, command.operands) : "finetune [COMMAND]");
  app.set_version_flag("--version", "finetune " FINETUNE_VERSION);
  app.allow_extras()->get_formatter()->column_width(34);
  if (!named) app.footer(command_list());
  for (const FlagGroup& group : groups) {
    const bool shown = group.serves(command.command) && !group.hidden;
    for (const Flag& flag : group.flags) declare(app, flag, shown ? group.title : "");
  }
  for (std::string& word : words) respell(word, groups);
  try {
    app.parse(std::vector(words.rbegin(), words.rend()));
  } catch (const CLI::Success& answer) {
    app.exit(answer);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw ConfigError("{}. `finetune {} --help` lists the flags.", error.what(), command.name);
  }
  std::vector<std::string> leftovers;
  for (const std::string& word : app.remaining()) {
    const bool is_run = command.command == Command::Compare && !word.starts_with('-');
    (is_run ? options.model_paths : leftovers).push_back(word);
  }
  refuse_leftovers(app, leftovers, command.name);
  if (command.command == Command::Preview) options.rows = 3;
  for (const FlagGroup& group : groups) {
    for (const Flag& flag : group.flags) apply_flag(app, flag);
  }
  log::set_level(options.log_level);
  check_together(options);
  find_example(options.config);
  if (options.schema_file && (command.command == Command::Predict || command.command == Command::Evaluate))
    options.schema = read_schema_file(*options.schema_file);
  if (options.schema_file && command.command == Command::Serve)
    throw ConfigError("--schema is not for `serve`, where each request gives its own in `response_format`.");
  for (const FlagGroup& group : groups) note_idle_flags(app, group, command);
  note_unused_names(app, options);
  return options;
}

}  // namespace finetune
