#include "evaluate/evaluate.h"

#include "base/base64.h"
#include "base/log.h"
#include "base/strings.h"
#include "data/lists.h"
#include "generate/answerer.h"
#include "grammar/answer_format.h"
#include "objective/rewards.h"
#include "report/report.h"

namespace finetune {
namespace {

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

// If the loss has a reference model, that reference stands for the parent, or else for the base: it is the same model,
// with the adapter as the run began. A base beside a parent serves as its own reference.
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
  const bool has_parent = std::ranges::count(variants, Variant::Parent) > 0;
  const Variant reference =
      has_parent && !config.trainer.preference.base_is_reference ? Variant::Parent : Variant::Base;
  for (const Variant variant : variants) {
    if (has_reference && run.has_adapter() && variant == reference) continue;
    ScoringModel scoring(run, variant, place, longest, bases);
    LoadedModel& loaded = scoring.loaded;
    const Packer packer = scoring.packer(examples);
    const BorrowedModel borrowed{loaded.model(), loaded.plan(), place, config.trainer.deterministic};
    const std::unique_ptr<Objective> objective =
        make_objective({loaded.config(), scoring.runner, packer, classes, run.text(), run.taught_tokens(), borrowed});
    const bool is_last = variant == variants.back();
    if (has_reference)
      objective->reference().copy_(is_last ? run.reference(loaded.adapter()) : loaded.model().parameters());
    const OrderedJson own = score(*objective, packer, variant);
    if (has_reference && is_last && variants.size() > 1) {
      loaded.model().parameters().copy_(objective->reference());
      scores[name_of(reference)] = score(*objective, packer, reference);
    }
    scores[name_of(variant)] = own;
  }
  return scores;
}

Prompter prompter_of(const TrainedRun& run, const ModelText& text, const Examples& rows) {
  Prompter prompter(run.config(), text, run.taught_tokens());
  prompter.show_too(special_labels(rows, prompter.tokenizer()));
  return prompter;
}

void answer_samples(const TrainedRun& run, const Prompter& prompter, std::vector<Sample>& samples,
                    const AnswerRequest& request, const Placement& place, BaseCache& bases) {
  std::vector<TokenIds> prompts = transformed(samples, [](const Sample& sample) { return sample.prompt_ids; });
  if (request.grammar) skip_reasoning(prompts, prompter);
  const int64_t longest_prompt = std::ssize(std::ranges::max(prompts, {}, &TokenIds::size));
  if (run.config().classifies()) {
    for (const Variant variant : request.variants) {
      const std::vector<Classification> results = Classifier(run, variant, place, longest_prompt, bases)(prompts);
      for (size_t i = 0; i < results.size(); ++i) samples[i].answers[variant] = {results[i].label};
    }
    return;
  }
  std::vector<int64_t> bounds = transformed(samples, [](const Sample& sample) { return sample.most_tokens; });
  const GenerationRequest generation{longest_prompt, std::min(request.batch_size, std::ssize(prompts)),
                                     std::ranges::max(bounds), request.grammar};
  if (run.config().generation.max_new_tokens) bounds.clear();
  for (const Variant variant : request.variants) {
    Answerer answerer(run, variant, place, prompter, generation, bases);
    ProgressBar progress(fmt::format("answering with the {}", name_of(variant)), std::ssize(prompts));
    int64_t answered = 0;
    const auto listen = [&](int64_t index, std::span<const int32_t> answer, Generator::Status status) {
      if (status == Generator::Status::Running) return;
      samples[index].answers[variant] = {prompter.decode_answer(answer), std::ssize(answer),
                                         status != Generator::Status::Stopped};
      progress.update(++answered);
    };
    answerer.run(prompts, 0, listen, bounds);
  }
}

OrderedJson sample_to_json(const Sample& sample) {
  OrderedJson json = {{"prompt", sample.prompt}, {"expected", sample.expected.value_or("")}};
  for (const Variant variant : {Variant::Base, Variant::Tuned}) json[name_of(variant)] = sample.text_of(variant);
  if (sample.answers.contains(Variant::Parent)) json["parent"] = sample.text_of(Variant::Parent);
  if (!sample.pictures.empty()) json["images"] = picture_names(sample);
  return json;
}

std::vector<std::string> picture_names(const Sample& sample) {
  return transformed(sample.pictures, [](const auto& picture) { return picture->name; });
}

void add_thumbnails(const Sample& sample, OrderedJson& entry) {
  constexpr size_t kMostShown = 8;
  constexpr int64_t kSide = 256;
  for (const auto& picture : std::span(sample.pictures).first(std::min(sample.pictures.size(), kMostShown)))
    entry["thumbnails"].push_back(to_base64(thumbnail(picture->decode(), kSide)));
}

std::string describe_sample(const Sample& sample) {
  const Variant before = sample.answers.contains(Variant::Parent) ? Variant::Parent : Variant::Base;
  const std::string pictures =
      sample.pictures.empty() ? "" : labelled_lines({{"pictures", join(picture_names(sample))}});
  return pictures + labelled_lines({{"prompt", sample.prompt},
                                    {"expected", sample.expected.value_or("")},
                                    {"before", sample.text_of(before)},
                                    {"after", sample.text_of(Variant::Tuned)}});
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
