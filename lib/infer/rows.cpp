#include "infer/rows.h"

#include "base/error.h"

namespace finetune {
namespace {

using Kind = RowChoice::Kind;

Examples first_of(const Examples& examples, std::optional<int64_t> limit) {
  if (limit.value_or(examples.size()) >= examples.size()) return examples;
  ExamplesBuilder first;
  for (int64_t row = 0; row < limit; ++row) first.add(examples[row]);
  return std::move(first).finish();
}

ChosenRows whole_file(const TrainedRun& run, const std::optional<std::string>& file, std::optional<int64_t> limit) {
  const Config config = with_only(run.config(), file);
  require_data(config);
  return {fs::path(config.dataset.value()).filename(), load_rows(config, run.text(), limit).examples};
}

ChosenRows find_rows(const TrainedRun& run, const RowChoice& choice) {
  const Config& config = run.config();
  const bool held_out = choice.kind == Kind::HeldOut;
  if (choice.kind == Kind::Full) return whole_file(run, std::nullopt, choice.limit);
  // A set with a file of its own needs no other file, unless a sample was drawn from them all.
  if (!config.preprocessing.sample_size && config.preprocessing.sample_ratio == 1) {
    if (config.test_set && (held_out || choice.kind == Kind::Test))
      return whole_file(run, config.test_set, choice.limit);
    if (config.validation_set && (held_out || choice.kind == Kind::Validation))
      return whole_file(run, config.validation_set, choice.limit);
  }
  const Splits splits = run.splits();
  if (choice.kind == Kind::Training) return {"the training split", first_of(splits.training, choice.limit)};
  if (choice.kind == Kind::Test || (held_out && splits.test.size() > 0))
    return {"the test split", first_of(splits.test, choice.limit)};
  return {"the validation split", first_of(splits.validation, choice.limit)};
}

}  // namespace

Config with_only(Config config, const std::optional<std::string>& dataset) {
  if (dataset || config.training_set) config.dataset = dataset ? dataset : config.training_set;
  config.training_set = config.validation_set = config.test_set = std::nullopt;
  return config;
}

ChosenRows choose_rows(const TrainedRun& run, const RowChoice& choice) {
  ChosenRows rows = find_rows(run, choice);
  if (rows.examples.size() == 0)
    throw InputError("{} has no rows. Pass --dataset FILE, or another --split.", rows.name);
  return rows;
}

}  // namespace finetune
