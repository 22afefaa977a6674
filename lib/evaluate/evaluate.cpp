#include "evaluate/evaluate.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "data/split/order.h"
#include "engine/pass_runner.h"
#include "engine/setup.h"
#include "generate/answerer.h"
#include "report/run_report.h"
#include "run/run_directory.h"

namespace finetune {
namespace {

constexpr int64_t kRowsAtOnce = 256;
constexpr size_t kMostRecordedSamples = 20;

const char* name_of(Variant variant) { return variant == Variant::Base ? "base" : "adapter"; }

OrderedJson score(LoadedModel& loaded, const Examples& examples, const char* label) {
  Group& group = *loaded.place().group;
  const Packer packer = packer_for(examples, loaded.config(), loaded.model().setup());
  PassRunner runner(loaded.model(), group, loaded.plan(), [] { return false; });
  const std::vector<int64_t> rows = ascending(examples.size());
  const Tensor sums = at::zeros({2}, at::device(loaded.place().device).dtype(at::kDouble));
  ProgressBar progress(fmt::format("scoring the {}", label), examples.size());
  double labels = 0;
  ops::for_chunks(examples.size(), kRowsAtOnce, [&](ops::RowRange part) {
    const Work work = runner.prepare(packer, std::span(rows).subspan(part.first, part.count));
    runner.run(work, PassMode::evaluation(), NextTokenLoss({sums[0], sums[1]}));
    labels += static_cast<double>(work.labels);
    progress.update(part.first + part.count);
  });
  group.all_reduce(sums);
  const double loss = sums[0].item<double>() / labels;
  if (!std::isfinite(loss)) {
    throw DivergedError("the {}'s loss is {}. Try --set trainer.precision=bfloat16, or float32.", label, loss);
  }
  return {{"loss", loss}, {"perplexity", std::exp(loss)}, {"token_accuracy", sums[1].item<double>() / labels}};
}

}  // namespace

OrderedJson score_rows(const TrainedRun& run, const ChosenRows& rows, const Variants& variants, const Placement& place,
                       BaseCache& bases) {
  int64_t labels = 0;
  for (int64_t row = 0; row < rows.examples.size(); ++row) labels += count_labels(rows.examples[row]);
  OrderedJson scores = {{"data", rows.name}, {"rows", rows.examples.size()}, {"labels", labels}};
  for (const Variant variant : variants) {
    LoadedModel loaded(run, variant, place, longest_row(rows.examples), bases);
    scores[name_of(variant)] = score(loaded, rows.examples, name_of(variant));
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
  for (int64_t row = 0; row < rows.size(); ++row) {
    for (auto& [prompt, answer] : request.every_turn ? questions_of(rows[row]) : std::vector{question_of(rows[row])}) {
      if (!answer.empty() && std::ranges::count(stop_ids, answer.back()) > 0) answer.pop_back();
      samples.push_back({row, prompter.decode(prompt), prompter.decode(answer)});
      // With room for white space around the same text, and for other tokens that spell it.
      if (request.bounded) bounds.push_back(std::ssize(answer) + (std::ssize(answer) / 4) + 8);
      prompts.push_back(std::move(prompt));
    }
  }
  const GenerationRequest generation{std::ssize(std::ranges::max(prompts, {}, &TokenIds::size)),
                                     std::min(request.batch_size, std::ssize(prompts)),
                                     request.bounded ? std::optional(std::ranges::max(bounds)) : std::nullopt};
  for (const Variant variant : request.variants) {
    Answerer answerer(run, variant, place, prompter, generation, bases);
    ProgressBar progress(fmt::format("answering with the {}", name_of(variant)), std::ssize(prompts));
    int64_t answered = 0;
    const auto listen = [&](int64_t index, std::span<const int32_t> answer, bool done) {
      if (!done) return;
      (variant == Variant::Base ? samples[index].base : samples[index].adapter) = prompter.decode(answer);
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
  if (!directory) return;
  const auto write = [&](const char* file, OrderedJson content) {
    content["format_version"] = RunDirectory::kVersion;
    write_json(*directory / file, content);
  };
  OrderedJson shown = OrderedJson::array();
  for (const Sample& sample : std::span(samples).first(std::min(samples.size(), kMostRecordedSamples))) {
    shown.push_back(
        {{"prompt", sample.prompt}, {"expected", sample.expected}, {"base", sample.base}, {"adapter", sample.adapter}});
  }
  try {
    if (!scores.is_null()) write("evaluation.json", scores);
    if (!samples.empty()) write("samples.json", {{"samples", shown}});
    write_run_report(*directory);
  } catch (const MachineError& error) {
    log::warning("the run's report is not updated: {}", error.what());
  }
}

}  // namespace finetune
