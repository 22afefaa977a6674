#include "evaluate/evaluate.h"

#include <algorithm>

#include "commands.h"
#include "ranks.h"
#include "report/report.h"

namespace finetune {
namespace {

constexpr size_t kSamplesShown = 3;

void write_answers(const fs::path& path, const std::vector<Sample>& samples) {
  std::vector<OrderedJson> records;
  records.reserve(samples.size());
  for (const auto& [row, prompt, expected, base, adapter] : samples) {
    records.push_back({{"row", row}, {"prompt", prompt}, {"expected", expected}, {"base", base}, {"adapter", adapter}});
  }
  write_records(path, records);
}

// Programs may look up any pair of labels, so --json includes the zeros that the stored scores leave out.
OrderedJson with_whole_confusion(OrderedJson scores, const TrainedRun& run) {
  if (!scores.contains("confusion")) return scores;
  Json zeros;
  for (const auto& [label, ids] : run.classes()) zeros[label] = 0;
  for (OrderedJson& row : scores["confusion"]) {
    Json whole = zeros;
    whole.update(Json(row));
    row = whole;
  }
  for (const char* variant : {"base", "adapter"}) {
    if (scores.contains(variant)) scores[variant] = with_whole_confusion(std::move(scores[variant]), run);
  }
  return scores;
}

void evaluate(const Options& options, const TrainedRun& run, const Placement& place) {
  BaseCache bases;
  const ChosenRows rows = run.choose_rows({split_for(options), options.rows});
  const bool is_reward = run.config().trainer.objective().reward_model();  // a reward model's base has no score head
  if (is_reward && options.generate)
    throw ConfigError("--generate: a reward model does not answer. Leave the flag out.");
  Variants variants = {Variant::Base, Variant::Tuned};
  if (options.no_base || is_reward) variants = {Variant::Tuned};
  if (!run.has_adapter()) variants = {Variant::Base};
  OrderedJson scores = score_rows(run, rows, variants, place, bases);
  std::vector<Sample> samples;
  if (options.generate) {
    const bool bounded = !run.overrides("generation.max_new_tokens") && !run.config().trainer.samples_answers();
    samples =
        answer_rows(run, rows.examples, {options.batch_size, variants, /*every_turn=*/true, bounded}, place, bases);
    scores["answers"] = samples.size();
    if (scores.contains("base")) scores["base"]["exact_match"] = exact_match(samples, &Sample::base);
    if (run.has_adapter()) scores["adapter"]["exact_match"] = exact_match(samples, &Sample::adapter);
  }
  if (place.world.rank != 0) return;

  scores.update(OrderedJson(scores[run.has_adapter() ? "adapter" : "base"]));
  for (size_t i = 0; i < std::min(samples.size(), kSamplesShown); ++i) log::info("{}", describe_sample(samples[i]));
  log::info("{}{} rows of {}", samples.empty() ? "" : "\n", rows.examples.count_rows(), rows.name);
  fmt::print("{}",
             options.json ? dump_json(with_whole_confusion(scores, run)) + "\n" : format_table(score_table(scores)));
  if (!options.json && scores.contains("confusion")) fmt::print("\n{}", format_table(class_table(scores)));
  record_evaluation(run, scores, samples);
  if (options.output) write_answers(*options.output, samples);
}

}  // namespace

int run_evaluate(const Options& options) {
  if (options.output && !options.generate) throw ConfigError("--output is for generated answers. Add --generate.");
  check_answers_file(options);
  return run_on_model_ranks(options,
                            [&](const TrainedRun& run, const Placement& place) { evaluate(options, run, place); });
}

}  // namespace finetune
