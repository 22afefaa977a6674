#include "infer/evaluate.h"

#include "commands.h"
#include "ranks.h"
#include "report/run_report.h"

namespace finetune {
namespace {

constexpr size_t kSamplesShown = 3;

void write_answers(const fs::path& path, const std::vector<Sample>& samples) {
  TextRows rows = {{"row", "prompt", "expected", "base", "adapter"}};
  for (const auto& [prompt, expected, base, adapter] : samples) {
    rows.push_back({std::to_string(rows.size() - 1), prompt, expected, base, adapter});
  }
  write_file(path, format_csv(rows));
}

void evaluate(const Options& options, const TrainedRun& run, const Placement& place) {
  BaseCache bases;
  const ChosenRows rows = choose_rows(run, {split_for(options), options.rows});
  OrderedJson scores = score_both(run, rows, place, bases);
  std::vector<Sample> samples;
  if (options.generate) {
    samples = answer_both(run, rows.examples, place, options.batch_size, bases);
    scores["base"]["exact_match"] = exact_match(samples, &Sample::base);
    scores["adapter"]["exact_match"] = exact_match(samples, &Sample::adapter);
  }
  if (place.world.rank != 0) return;

  scores.update(OrderedJson(scores["adapter"]));
  for (size_t i = 0; i < std::min(samples.size(), kSamplesShown); ++i) log::info("{}", describe_sample(samples[i]));
  log::info("{}{} rows of {}", samples.empty() ? "" : "\n", rows.examples.size(), rows.name);
  fmt::print("{}", options.json ? dump_json(scores) + "\n" : format_table(score_table(scores)));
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
