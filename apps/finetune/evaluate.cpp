#include "evaluate/evaluate.h"

#include <algorithm>

#include "base/sha256.h"
#include "commands.h"
#include "evaluate/record.h"
#include "evaluate/task.h"
#include "ranks.h"
#include "report/report.h"

namespace finetune {
namespace {

constexpr size_t kSamplesShown = 3;
constexpr int64_t kWorstInReport = 10;

void write_answers(const fs::path& path, const std::vector<Sample>& samples) {
  std::vector<OrderedJson> records;
  records.reserve(samples.size());
  for (const Sample& sample : samples)
    records.emplace_back(OrderedJson{{"row", sample.row}}).update(sample_to_json(sample));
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
  for (const char* variant : {"base", "parent", "adapter"}) {
    if (scores.contains(variant)) scores[variant] = with_whole_confusion(std::move(scores[variant]), run);
  }
  return scores;
}

Variants variants_for(const Options& options, const TrainedRun& run) {
  if (!run.has_adapter()) return {Variant::Base};
  // A reward model's base has no score head.
  if (options.no_base || run.config().trainer.objective().reward_model()) return {Variant::Tuned};
  return run.parent() ? Variants{Variant::Base, Variant::Parent, Variant::Tuned}
                      : Variants{Variant::Base, Variant::Tuned};
}

// The flags that need generated answers imply --generate. An objective with rewards generates for its loss anyway.
bool generates(const Options& options, const TrainerConfig& trainer) {
  const bool needs_answers =
      trainer.samples_answers() ? options.worst.has_value() : trainer.reinforcement.command.command.has_value();
  return options.generate || options.schema_file || needs_answers;
}

void print_scores(const Options& options, const TrainedRun& run, OrderedJson scores) {
  const char* shown = scores.contains("answers") ? "worst" : "highest_loss";
  if (options.json) {
    for (const char* key : {"worst", "highest_loss"}) {
      for (size_t i = 0; scores.contains(key) && i < scores[key].size(); ++i) scores[key][i].erase("thumbnails");
    }
    scores["worst"] = scores.value(shown, OrderedJson());
    if (!options.worst) scores.erase("worst");
    return fmt::print("{}\n", dump_json(with_whole_confusion(scores, run)));
  }
  fmt::print("{}", format_table(score_table(scores)));
  if (scores.contains("confusion")) fmt::print("\n{}", format_table(class_table(scores)));
  if (options.worst && scores.contains("worst"))
    fmt::print("\n{}\n{}",
               scores["worst"].empty() ? "No answer is wrong." : "The worst answers:", describe_worst(scores["worst"]));
  if (scores.contains("highest_loss")) fmt::print("\nThe highest losses:\n{}", describe_worst(scores["highest_loss"]));
}

void evaluate(const Options& options, const TrainedRun& run, const Placement& place) {
  const bool generating = generates(options, run.config().trainer);
  if (run.config().trainer.objective().reward_model() && (generating || options.worst)) {
    throw ConfigError("{}: a reward model does not answer. Leave the flag out.",
                      options.generate ? "--generate" : "--worst, --schema or --reward_command");
  }
  if (options.output && !generating) throw ConfigError("--output is for generated answers. Add --generate.");
  const ChosenRows rows = run.choose_rows({split_for(options), options.rows});
  const ModelText text = run.text();
  AnswerRequest request{options.batch_size, variants_for(options, run)};
  const Variant last = request.variants.back();
  std::optional<Prompter> prompter;
  std::vector<Sample> samples;
  if (generating) {
    request.grammar = schema_grammar(options, prompter.emplace(prompter_of(run, text, rows.examples)));
    samples = samples_of(rows.examples, *prompter, Turns::All);
    for (Sample& sample : samples) {  // under a schema, the model skips its reasoning
      if (options.schema && sample.expected) sample.expected = std::string(after_reasoning(*sample.expected));
    }
    add_cells(samples, rows.examples, run.config());
  }

  BaseCache bases;
  OrderedJson scores = score_rows(run, rows, request.variants, place, bases);
  ScoredAnswers scored;
  if (prompter) {
    answer_samples(run, *prompter, samples, request, place, bases);
    if (place.world.rank == 0 && options.output)
      write_answers(*options.output, samples);  // before a reward command can fail
    scored = add_task_scores(run, rows, samples, request.variants, place, scores);
    scores["worst"] = worst_answers(rows.examples, samples, scored, last, options.worst.value_or(kWorstInReport));
  }
  if (options.schema_file) {
    scores["schema"] = fs::path(*options.schema_file).filename().string();
    scored.schema = sha256(dump_json(options.schema.value()));
  }
  const bool of_training = split_for(options) == RowChoice::Kind::Training && !run.config().trainer.samples_answers();
  if (options.worst && (!generating || of_training))
    scores["highest_loss"] = highest_losses(run, rows.examples, request, *options.worst, place, bases);
  if (place.world.rank != 0) return;

  scores.update(OrderedJson(scores[name_of(last)]));
  const size_t shown = options.worst ? 0 : std::min(samples.size(), kSamplesShown);
  for (const Sample& sample : std::span(samples).first(shown)) log::info("{}", describe_sample(sample));
  log::info("{}{} rows of {}{}", shown > 0 ? "\n" : "", rows.examples.count_rows(), rows.name,
            generating ? ", with 95% intervals" : "");
  print_scores(options, run, scores);
  record_evaluation(run, scores, samples, scored);
}

}  // namespace

int run_evaluate(const Options& options) {
  check_answers_file(options);
  return run_on_model_ranks(options,
                            [&](const TrainedRun& run, const Placement& place) { evaluate(options, run, place); });
}

}  // namespace finetune
