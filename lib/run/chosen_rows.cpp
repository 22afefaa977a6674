#include "run/chosen_rows.h"

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"

namespace finetune {
namespace {

std::string file_names(Paths paths) {
  for (std::string& path : paths) path = fs::path(path).filename();
  return join(paths);
}

ChosenRows untrained_rows(const std::string& name, const Examples& all, const TrainedRows& trained) {
  const Examples others = trained.others_among(all);
  const int64_t left_out = all.count_rows() - others.count_rows();
  if (left_out == 0) return {name, all};
  if (others.size() == 0) {
    throw InputError(
        "{}: the run was trained on every one of these {} rows, so none is left to score. Name other rows with "
        "--dataset, or ask for the training rows with --split train.",
        name, left_out);
  }
  log::note("{}: {} of the {} rows were trained on, and are left out.", name, left_out, all.count_rows());
  return {name, others, left_out};
}

ChosenRows find_rows(const TrainedRun& run, const RowChoice& choice) {
  using Kind = RowChoice::Kind;
  const Config& config = run.config();
  const bool held_out = choice.kind == Kind::HeldOut;
  if (config.data_paths().empty() && config.validation_set.empty() && config.test_set.empty())
    throw ConfigError("{} has no rows of its own. Pass --dataset FILE.", run.name());
  if (choice.kind == Kind::Full) {
    const Examples all = load_rows(config.without_held_out_sets(), run.text(), {}).examples;
    return untrained_rows(file_names(config.data_paths()), all, run.is_run() ? run.trained_rows() : TrainedRows());
  }
  for (const auto& [kind, part, paths] : {std::tuple{Kind::Test, Part::Test, &config.test_set},
                                          {Kind::Validation, Part::Validation, &config.validation_set}}) {
    if (paths->empty() || (!held_out && choice.kind != kind) || run.sampled_set(part)) continue;
    const Examples all = load_rows(config, run.text(), {}, part).examples;
    ChosenRows rows = untrained_rows(file_names(*paths), all, run.trained_rows());
    run.warn_if_changed(part, rows.examples);
    return rows;
  }
  const Splits splits = run.splits();
  if (choice.kind == Kind::Training) return {"the training split", splits.training};
  if (choice.kind == Kind::Test || (held_out && splits.test.size() > 0))
    return untrained_rows("the test split", splits.test, run.trained_rows(&splits));
  return untrained_rows("the validation split", splits.validation, run.trained_rows(&splits));
}

}  // namespace

ChosenRows choose_rows(const TrainedRun& run, const RowChoice& choice) {
  ChosenRows rows = find_rows(run, choice);
  if (rows.examples.size() == 0)
    throw InputError("{} has no rows. Pass --dataset FILE, or another --split.", rows.name);
  rows.examples = rows.examples.first_rows(choice.limit);
  return rows;
}

}  // namespace finetune
