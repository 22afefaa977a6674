#pragma once

#include <algorithm>
#include <array>
#include <functional>

#include "options.h"

// The commands and their flags. `--help` and docs/commands.md are both made from these definitions.
namespace finetune {

struct CommandName {
  Command command;
  const char* name;
  const char* summary;
  const char* operands = "";  // what follows the name, besides flags
};

// The first is the default.
constexpr auto kCommands = std::to_array<CommandName>({
    {Command::Train, "train", "Train an adapter. This is the default command"},
    {Command::Init, "init", "Print a config for your data, or translate an Axolotl or LLaMA-Factory config"},
    {Command::Validate, "validate", "Check the config, and print it with every default filled in"},
    {Command::Preview, "preview", "Show rows as the model sees them, with the tokens in the loss marked"},
    {Command::Evaluate, "evaluate", "Score a run's adapter and its base model on the same rows"},
    {Command::Predict, "predict", "Answer prompts with a run's model"},
    {Command::Serve, "serve", "Serve one or more runs over HTTP, with OpenAI's API and Ludwig's API"},
    {Command::Export, "export", "Write a run's model for Transformers, bitsandbytes or llama.cpp"},
    {Command::Sweep, "sweep", "Search hyperparameters: train a trial for each set of values, and rank the trials"},
    {Command::Compare, "compare", "Show how runs differ in their settings and their metrics", " RUN..."},
    {Command::Download, "download", "Fetch the model and the data now, to train offline later"},
    {Command::Doctor, "doctor", "Check the driver, the GPUs, NCCL and every kernel"},
});

struct Flag {
  using Apply = std::function<void(const std::string& value)>;  // a bad value is a ConfigError

  std::vector<std::string> names;  // `--help` shows the first name
  std::string value_name;          // empty for a switch
  Apply apply;
  std::string help;
};

struct FlagGroup {
  std::string title;
  // `train` refuses the flags of other commands. The rest accept them with a note, so one command line can serve all.
  std::vector<Command> commands;
  std::vector<Flag> flags;
  bool hidden = false;  // from `--help`

  bool serves(Command command) const { return std::ranges::count(commands, command) > 0; }
};

// Every flag, bound to `options`, in the order in which the flags are applied.
std::vector<FlagGroup> flag_groups(Options& options);

}  // namespace finetune
