#include "column_question.h"
#include "commands.h"
#include "starter/suggest.h"
#include "starter/translation.h"

namespace finetune {

int run_init(const Options& options) {
  const auto sets = [&](std::string_view key) {
    return std::ranges::any_of(options.config.overrides,
                               [&](const Override& change) { return change.key == key && change.value != "null"; });
  };
  if (!options.translated && !(sets("base_model") && (sets("dataset") || sets("training_set")))) {
    throw ConfigError(
        "init needs --dataset FILE and --base_model NAME, or --from with an Axolotl or LLaMA-Factory config.");
  }
  if (options.translated && (options.target || !options.inputs.empty()))
    throw ConfigError("--input and --target cannot be combined with --from, whose config names the columns.");
  check_answers_file(options);
  for (const std::string& note : options.config.notes) log::write(log::Level::Note, note);
  Draft draft = options.translated ? translate_config(*options.translated, options.config)
                                   : suggest_config(options.config, {options.inputs, options.target},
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
