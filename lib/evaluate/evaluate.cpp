#include "evaluate/evaluate.h"

#include "base/log.h"
#include "base/strings.h"
#include "generate/answerer.h"
#include "objective/rewards.h"
#include "report/report.h"
#include "run/run_directory.h"

namespace finetune {
namespace {

constexpr size_t kMostRecordedSamples = 20;

const char* name_of(Variant variant) { return variant == Variant::Base ? "base" : "adapter"; }

std::string Sample::*answer_of(Variant variant) { return variant == Variant::Base ? &Sample::base : &Sample::adapter; }

// Orders the metrics for reading: the loss, the other numbers, and then the tables.
OrderedJson score(Objective& objective, const Packer& packer, Variant variant) {
  const Json scores =
      objective.evaluate({name_of(variant), packer, packer.examples().rows(), /*thorough=*/true}).value();
  if (const double loss = scores["loss"]; !std::isfinite(loss)) {
    throw DivergedError("the {}'s loss is {}. Try --set trainer.precision=bfloat16, or float32.", name_of(variant),
                        loss);
  }
  OrderedJson ordered = {{"loss", scores["loss"]}};
  for (const auto& [name, value] : scores.items())
    if (value.is_number()) ordered[name] = value;
  ordered.update(OrderedJson(scores));
  return ordered;
}

}  // namespace

// If the loss has a reference model, "base" is that reference: the same model, with the adapter as the run began.
OrderedJson score_rows(const TrainedRun& run, const ChosenRows& rows, const Variants& variants, const Placement& place,
                       BaseCache& bases) {
  const Classes classes = run.classes();
  const Examples examples = respelled(rows.examples, classes, run.config());
  warn_of_unknown_labels(examples, "the rows", classes);
  int64_t labels = 0;
  for (int64_t index = 0; index < examples.size(); ++index) labels += count_labels(examples[index]);
  OrderedJson scores = {{"data", rows.name},
                        {"rows", examples.count_rows()},
                        {"rows_left_out", rows.left_out},
                        {"data_hash", rows.examples.fingerprint()},
                        {"labels", labels}};

  const Config& config = run.config();
  const int64_t longest =
      longest_example(config, read_architecture(run.base(Variant::Tuned), config.model_parameters), examples, classes);
  if (config.trainer.samples_answers()) {
    if (run.had_reward_command() && !config.trainer.reinforcement.command.command)
      throw ConfigError("the run was trained with a --reward_command, which a run never stores. Pass it again.");
    Rewards::check_rows(config, examples);
    scores.erase("labels");
  }
  const bool has_reference = config.trainer.has_reference();
  for (const Variant variant : has_reference ? Variants{Variant::Tuned} : variants) {
    ScoringModel scoring(run, variant, place, longest, bases);
    LoadedModel& loaded = scoring.loaded;
    const Packer packer = scoring.packer(examples);
    const BorrowedModel borrowed{loaded.model(), loaded.plan(), place, config.trainer.deterministic};
    const std::unique_ptr<Objective> objective =
        make_objective({loaded.config(), scoring.runner, packer, classes, run.text(), run.taught_tokens(), borrowed});
    if (has_reference) objective->reference().copy_(run.reference(loaded.adapter()));
    const OrderedJson own = score(*objective, packer, variant);
    if (has_reference && variants.size() > 1) {
      loaded.model().parameters().copy_(objective->reference());
      scores["base"] = score(*objective, packer, Variant::Base);
    }
    scores[name_of(variant)] = own;
  }
  return scores;
}

std::vector<Sample> answer_rows(const TrainedRun& run, const Examples& rows, const AnswerRequest& request,
                                const Placement& place, BaseCache& bases) {
  const ModelText text = run.text();
  Prompter prompter(run.config(), text, run.taught_tokens());
  prompter.show_too(special_labels(rows, prompter.tokenizer()));
  const TokenIds stop_ids = prompter.stop_ids();
  std::vector<Sample> samples;
  std::vector<TokenIds> prompts;
  std::vector<int64_t> bounds;
  const RowList firsts = rows.rows();
  for (int64_t row = 0; row < std::ssize(firsts); ++row) {
    const Example example = rows[firsts[row]];
    for (auto& [prompt, answer] : request.every_turn ? questions_of(example) : std::vector{question_of(example)}) {
      if (!answer.empty() && std::ranges::count(stop_ids, answer.back()) > 0) answer.pop_back();
      samples.push_back({row, prompter.decode(prompt), prompter.decode_answer(answer)});
      if (run.config().trainer.samples_answers())
        samples.back().expected = PromptRow::of(rows, row).target.value_or("");
      // The bound allows for white space around the expected text, and for another tokenisation of the text.
      if (request.bounded) bounds.push_back(std::ssize(answer) + (std::ssize(answer) / 4) + 8);
      prompts.push_back(std::move(prompt));
    }
  }
  const int64_t longest_prompt = std::ssize(std::ranges::max(prompts, {}, &TokenIds::size));
  if (run.config().classifies()) {
    for (const Variant variant : request.variants) {
      const std::vector<Classification> results = Classifier(run, variant, place, longest_prompt, bases)(prompts);
      for (size_t i = 0; i < results.size(); ++i) samples[i].*answer_of(variant) = results[i].label;
    }
    return samples;
  }
  const GenerationRequest generation{longest_prompt, std::min(request.batch_size, std::ssize(prompts)),
                                     request.bounded ? std::optional(std::ranges::max(bounds)) : std::nullopt};
  for (const Variant variant : request.variants) {
    Answerer answerer(run, variant, place, prompter, generation, bases);
    ProgressBar progress(fmt::format("answering with the {}", name_of(variant)), std::ssize(prompts));
    int64_t answered = 0;
    const auto listen = [&](int64_t index, std::span<const int32_t> answer, bool done) {
      if (!done) return;
      samples[index].*answer_of(variant) = prompter.decode_answer(answer);
      progress.update(++answered);
    };
    answerer.run(prompts, 0, listen, bounds);
  }
  return samples;
}

double exact_match(const std::vector<Sample>& samples, std::string Sample::*answer) {
  const auto right = std::ranges::count_if(
      samples, [&](const Sample& sample) { return trim(sample.*answer) == trim(sample.expected); });
  return static_cast<double>(right) / static_cast<double>(samples.size());
}

std::string describe_sample(const Sample& sample) {
  std::string text;
  for (const auto& [label, value] : {std::pair{"prompt", &sample.prompt},
                                     {"expected", &sample.expected},
                                     {"before", &sample.base},
                                     {"after", &sample.adapter}}) {
    text += fmt::format("\n{:>9}  {}", label, join(split(trim(*value), '\n'), "\n           "));
  }
  return text;
}

void record_evaluation(const TrainedRun& run, const OrderedJson& scores, const std::vector<Sample>& samples) {
  const std::optional<fs::path> directory = run.directory();
  if (!directory || run.is_checkpoint()) return;
  const auto write = [&](const fs::path& file, OrderedJson content) {
    content["format_version"] = RunDirectory::kVersion;
    write_json(*directory / file, content);
  };
  OrderedJson shown = OrderedJson::array();
  for (const Sample& sample : std::span(samples).first(std::min(samples.size(), kMostRecordedSamples))) {
    shown.push_back(
        {{"prompt", sample.prompt}, {"expected", sample.expected}, {"base", sample.base}, {"adapter", sample.adapter}});
  }
  try {
    const fs::path first = *directory / kFirstEvaluation;
    const std::string hash = scores.is_null() ? "" : scores["data_hash"];
    if (hash.empty() || !fs::exists(first) || read_json(first).value("data_hash", "") == hash) {
      if (!scores.is_null()) write(first.filename(), scores);
      if (!samples.empty()) write("samples.json", {{"samples", shown}});
    } else {
      OrderedJson record = scores;
      if (!samples.empty()) record["samples"] = shown;
      make_directories(*directory / kLaterEvaluations);
      write(later_evaluation_file(hash), record);
    }
    write_run_report(*directory);
  } catch (const MachineError& error) {
    log::warning("the run's report is not updated: {}", error.what());
  }
}

std::vector<double> reward_scores(const TrainedRun& run, const Examples& examples, const Placement& place,
                                  BaseCache& bases) {
  ScoringModel model(run, Variant::Tuned, place, longest_row(examples), bases);
  const Packer packer = model.packer(examples);
  std::vector<double> scores;
  for_blocks({"answers", packer, examples.rows(), /*thorough=*/true}, [&](std::span<const int64_t> rows) {
    model.add_rewards(packer, rows, scores);
    return true;
  });
  require_finite(scores);
  return scores;
}

}  // namespace finetune
