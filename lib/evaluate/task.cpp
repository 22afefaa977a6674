#include "evaluate/task.h"

#include <numeric>

#include "base/log.h"
#include "base/strings.h"
#include "score/text_scores.h"

namespace finetune {
namespace {

OrderedJson describe_answer(const Examples& rows, const Sample& sample, Variant variant, const NamedScores& scores) {
  const RowOrigin origin = rows.tag(sample.example).origin;
  OrderedJson entry = {{"line", origin.line},
                       {"file", origin.file},
                       {"unit", origin.unit},
                       {"prompt", sample.prompt},
                       {"expected", sample.expected.value_or("")},
                       {"response", sample.text_of(variant)},
                       {"scores", scores}};
  if (!sample.pictures.empty()) entry["images"] = picture_names(sample);
  add_thumbnails(sample, entry);
  return entry;
}

void note_limits(const ScoredAnswers& scored, const std::vector<Sample>& samples) {
  if (const size_t fields = scored.count_fields(); fields > ScoredAnswers::kMostFields)
    log::note("the expected answers have {} fields, and only the {} commonest are shown.", fields,
              ScoredAnswers::kMostFields);
  const auto wordless = std::ranges::count_if(samples, [](const Sample& sample) {
    return sample.expected && rouge_l(*sample.expected, *sample.expected) == 0;
  });
  if (2 * wordless > std::ssize(samples))
    log::note("rouge_l reads only the letters a to z and digits, and {} of the expected answers have none. Go by chrf.",
              wordless);
}

struct TurnLoss {
  double loss;
  int64_t row;
  int64_t turn;
};

std::vector<TurnLoss> turn_losses(const TrainedRun& run, const Examples& rows, Variant variant, const Placement& place,
                                  BaseCache& bases) {
  ScoringModel model(run, variant, place, longest_row(rows), bases);
  const Packer packer = model.packer(rows);
  std::vector<TurnLoss> losses;
  for_blocks({"rows one by one", packer, rows.rows(), /*thorough=*/true}, [&](std::span<const int64_t> block) {
    const ValuesByExample values = model.runner.score(packer, block, ForwardMode::evaluation()).value();
    for (const int64_t row : block) {
      if (rows.tag(row).role == Role::Undesirable) continue;
      auto next = values.at(row).log_probabilities.begin();
      int64_t turn = 0;
      for (const auto& [prompt, answer] : questions_of(rows[row])) {
        const double sum = std::accumulate(next, next + std::ssize(answer), 0.0);
        losses.push_back({-sum / static_cast<double>(answer.size()), row, turn++});
        next += std::ssize(answer);
      }
    }
    return true;
  });
  return losses;
}

}  // namespace

ScoredAnswers add_task_scores(const TrainedRun& run, const ChosenRows& rows, const std::vector<Sample>& samples,
                              const Variants& variants, const Placement& place, OrderedJson& scores) {
  const Config& config = run.config();
  std::optional<Rewards> rewards;
  if (config.trainer.samples_answers() || config.trainer.reinforcement.command.command)
    rewards.emplace(config, place, longest_row(rows.examples) + config.generation.max_new_tokens.value_or(0));
  scores["answers"] = samples.size();
  ScoredAnswers scored;
  for (const Variant variant : variants) {
    scored = score_samples(samples, rows.examples, variant, config, rewards ? &*rewards : nullptr, [] {
               return false;
             }).value();
    OrderedJson& own = scores[name_of(variant)];
    own.update(scored.summary());
    own["answers_cut_short"] =
        std::ranges::count_if(samples, [&](const Sample& sample) { return sample.answers.at(variant).cut_short; });
  }
  note_limits(scored, samples);
  scored.data = rows.name;
  return scored;
}

OrderedJson worst_answers(const Examples& rows, const std::vector<Sample>& samples, const ScoredAnswers& scored,
                          Variant variant, int64_t count) {
  OrderedJson worst = OrderedJson::array();
  for (const size_t index : scored.worst(count))
    worst.push_back(describe_answer(rows, samples[index], variant, scored.answers[index].scores));
  return worst;
}

OrderedJson highest_losses(const TrainedRun& run, const Examples& rows, const AnswerRequest& request, int64_t count,
                           const Placement& place, BaseCache& bases) {
  const Variant variant = request.variants.back();
  std::vector<TurnLoss> losses = turn_losses(run, rows, variant, place, bases);
  std::ranges::stable_sort(losses, std::greater(), &TurnLoss::loss);
  losses.resize(std::min(std::ssize(losses), count));

  const ModelText text = run.text();
  const Prompter prompter = prompter_of(run, text, rows);
  std::vector<Sample> samples;
  for (const auto& [loss, row, turn] : losses) {
    samples.push_back(samples_of(rows.select({&row, 1}), prompter, Turns::All).at(turn));
    samples.back().example = row;
  }
  const bool answers = !run.config().prompt.document_column && !samples.empty();
  if (answers) answer_samples(run, prompter, samples, {request.batch_size, {variant}, request.grammar}, place, bases);
  OrderedJson highest = OrderedJson::array();
  for (size_t i = 0; i < samples.size(); ++i) {
    const NamedScores scores =
        answers ? score_answer(samples[i].expected.value(), samples[i].text_of(variant)) : NamedScores();
    highest.push_back(describe_answer(rows, samples[i], variant, scores));
    highest.back()["loss"] = losses[i].loss;
  }
  return highest;
}

}  // namespace finetune
