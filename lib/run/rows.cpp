#include "run/rows.h"

#include "base/error.h"
#include "base/strings.h"

namespace finetune {
namespace {

using Kind = RowChoice::Kind;

Examples first_of(const Examples& examples, std::optional<int64_t> limit) {
  if (limit.value_or(examples.size()) >= examples.size()) return examples;
  ExamplesBuilder first;
  for (int64_t row = 0; row < limit; ++row) first.add(examples[row]);
  return std::move(first).finish();
}

std::string name_of(Paths paths) {
  for (std::string& path : paths) path = fs::path(path).filename();
  return join(paths);
}

ChosenRows find_rows(const TrainedRun& run, const RowChoice& choice) {
  const Config& config = run.config();
  const bool held_out = choice.kind == Kind::HeldOut;
  if (choice.kind == Kind::Full) {
    return {name_of(config.dataset.empty() ? config.training_set : config.dataset),
            load_rows(without_held_out_sets(config), run.text(), choice.limit).examples};
  }
  // A set with a file of its own needs no other file, unless a sample was drawn from them all.
  if (!config.preprocessing.sample_size && config.preprocessing.sample_ratio == 1) {
    if (!config.test_set.empty() && (held_out || choice.kind == Kind::Test))
      return {name_of(config.test_set), first_of(run.given_set(Part::Test), choice.limit)};
    if (!config.validation_set.empty() && (held_out || choice.kind == Kind::Validation))
      return {name_of(config.validation_set), first_of(run.given_set(Part::Validation), choice.limit)};
  }
  const Splits splits = run.splits();
  if (choice.kind == Kind::Training) return {"the training split", first_of(splits.training, choice.limit)};
  if (choice.kind == Kind::Test || (held_out && splits.test.size() > 0))
    return {"the test split", first_of(splits.test, choice.limit)};
  return {"the validation split", first_of(splits.validation, choice.limit)};
}

}  // namespace

Config without_held_out_sets(Config config) {
  config.validation_set = config.test_set = {};
  return config;
}

ChosenRows choose_rows(const TrainedRun& run, const RowChoice& choice) {
  ChosenRows rows = find_rows(run, choice);
  if (rows.examples.size() == 0)
    throw InputError("{} has no rows. Pass --dataset FILE, or another --split.", rows.name);
  return rows;
}

}  // namespace finetune
