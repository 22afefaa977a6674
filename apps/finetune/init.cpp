#include <unistd.h>

#include <iostream>

#include "base/strings.h"
#include "commands.h"
#include "data/read/table.h"
#include "run/parent.h"
#include "starter/columns.h"
#include "starter/draft.h"
#include "starter/translation.h"

namespace finetune {
namespace {

std::string list_columns(const DataSurvey& data) {
  size_t width = 0;
  for (const ColumnSurvey& column : data.columns) width = std::max(width, excerpt(column.name).size());
  std::string list;
  for (size_t index = 0; index < data.columns.size(); ++index) {
    const ColumnSurvey& column = data.columns[index];
    std::vector<std::string> facts;
    if (column.dates == column.filled) facts.emplace_back("dates");
    if (column.has_pictures) facts.emplace_back("pictures");
    if (column.holds_labels()) facts.push_back(fmt::format("{} values", column.values.size()));
    if (column.filled < data.rows)
      facts.push_back(fmt::format("empty in {} of {} rows", data.rows - column.filled, data.rows));
    list += fmt::format("  {:>2}. {:<{}}  {}{}\n", index + 1, excerpt(column.name), width, excerpt(column.sample),
                        facts.empty() ? "" : " (" + join(facts) + ")");
  }
  return list;
}

// Finds a column by its name, or else by its number in the list. Null if neither matches.
const ColumnSurvey* column_typed(const DataSurvey& data, std::string_view typed) {
  const std::string word = ascii_lower(trim(typed));
  if (const ColumnSurvey* named = data.find({word})) return named;
  for (size_t index = 0; index < data.columns.size(); ++index) {
    if (word == std::to_string(index + 1)) return &data.columns[index];
  }
  return nullptr;
}

// Asks until the answer names columns, none of which is `taken` or named twice.
std::vector<std::string> read_columns(const DataSurvey& data, std::string_view question, bool several,
                                      const std::vector<std::string>& taken) {
  while (true) {
    std::cerr << question << " " << std::flush;
    std::string line;
    if (!std::getline(std::cin, line))
      throw ConfigError("no column was chosen. Pass --input COLUMN and --target COLUMN.");
    std::vector<std::string> words = {line};
    if (column_typed(data, line) == nullptr) words = split(trim(line), line.find(',') == std::string::npos ? ' ' : ',');
    std::erase(words, "");
    std::vector<std::string> names;
    for (const std::string& word : words) {
      const ColumnSurvey* column = column_typed(data, word);
      if (column != nullptr && std::ranges::count(taken, column->name) + std::ranges::count(names, column->name) == 0)
        names.push_back(column->name);
    }
    if (!names.empty() && names.size() == words.size() && (several || names.size() == 1)) return names;
    std::cerr << (several ? "Type numbers or names from the list, each once, and not the answer's.\n"
                          : "Type one number or name from the list, and not an input's.\n");
  }
}

// Shows the columns, and asks at a terminal for what `choice` lacks. Without a terminal, throws a ConfigError that
// gives the command to complete.
void ask_for_columns(const Options& options, const DataSurvey& data, const UnclearColumns& doubt,
                     ColumnChoice& choice) {
  const std::string shown = fmt::format("{}: {}.\n{}", printable(data.name), doubt.what(), list_columns(data));
  if (isatty(STDIN_FILENO) == 0 || isatty(STDERR_FILENO) == 0 || data.columns.size() < 2) {
    std::vector<std::string> words;
    std::ranges::transform(options.arguments, std::back_inserter(words), shell_word);
    throw ConfigError(
        "{}Name each column that the model will be given when it is used, and the one that it should write:\n  {}{}{}",
        shown, printable(join(words, " ")), choice.inputs.empty() ? " --input COLUMN" : "",
        choice.target ? "" : " --target COLUMN");
  }
  std::cerr << shown;
  if (!choice.target)
    choice.target =
        read_columns(data, "Which column should the model learn to write?", /*several=*/false, choice.inputs)[0];
  if (!choice.inputs.empty()) return;
  choice.inputs = read_columns(data, "Which columns will it be given when it is used? (such as 2, 3)", /*several=*/true,
                               {named_column(data, *choice.target, "--target").name});
}

// The layout is not known yet, so the parent's settings are found with a placeholder layout.
ConfigSource with_parent(ConfigSource flags) {
  if (!flags.sets({"adapter.pretrained_adapter_weights"})) return flags;
  ConfigSource probe = flags;
  probe.text = "{adapter: {type: lora}, prompt: {text: {column: text}}}";
  std::erase_if(probe.overrides, [](const Override& change) {
    return !change.key.starts_with("adapter") && !change.key.starts_with("quantization") &&
           !change.key.starts_with("model_parameters") && change.key != "base_model";
  });
  const size_t given = probe.overrides.size();
  probe = inherit_from_parent(std::move(probe), Network::Allowed);
  flags.overrides.insert(flags.overrides.end(), probe.overrides.begin() + static_cast<ptrdiff_t>(given),
                         probe.overrides.end());
  std::tie(flags.notes, flags.inheritance) = std::tie(probe.notes, probe.inheritance);
  return flags;
}

}  // namespace

int run_init(const Options& options) {
  const ConfigSource flags = options.translated ? options.config : with_parent(options.config);
  if (!options.translated && !(flags.sets({"base_model"}) && flags.sets({"dataset", "training_set"}))) {
    throw ConfigError(
        "init needs --dataset FILE and --base_model NAME or --model_load_path RUN, or else --from with an Axolotl or "
        "LLaMA-Factory config. A good first model is Qwen/Qwen3.5-4B, or Qwen/Qwen3.5-0.8B without a GPU. Both can see "
        "pictures.");
  }
  if (options.translated && (options.target || !options.inputs.empty()))
    throw ConfigError("--input and --target cannot be combined with --from, whose config names the columns.");
  check_answers_file(options);
  for (const std::string& note : flags.notes) log::write(log::Level::Note, note);
  Draft draft = options.translated ? translate_config(*options.translated, options.config)
                                   : suggest_config(flags, {options.inputs, options.target},
                                                    std::bind_front(ask_for_columns, std::cref(options)));
  draft.make_paths_absolute();
  for (const std::string& warning : draft.check().warnings) log::write(log::Level::Warning, warning);
  for (const auto& [key, reason] : draft.not_carried.items())
    log::warning("{} is not carried over: {}", key, reason.get<std::string>());
  for (const std::string& difference : draft.differences) log::note("{}", difference);

  if (options.output) {
    write_file(*options.output, draft.to_yaml());
    log::info("Train with: finetune train --config {}", *options.output);
  }
  if (options.json) {
    fmt::print(
        "{}\n",
        dump_json({{"config", draft.keys}, {"not_carried", draft.not_carried}, {"differences", draft.differences}}));
  } else if (!options.output) {
    fmt::print("{}", draft.to_yaml());
  }
  return 0;
}

}  // namespace finetune
