#include "train/answer_evaluator.h"

#include "base/strings.h"

namespace finetune {
namespace {

constexpr int64_t kMostEvaluatedAtOnce = 64;

bool generates(const Job& job) {
  return std::ranges::any_of(job.named_splits(),
                             [&](const auto& split) { return job.config.trainer.generates_on(split.first); });
}

Prompter prompter_for(const Job& job) {
  Prompter prompter(job.with_chat, job.text, job.taught);
  for (const auto& [name, split] : job.named_splits())
    prompter.show_too(special_labels(split->examples(), prompter.tokenizer()));
  return prompter;
}

// The expected answers alone decide which scores there are.
void check_validation_metric(const std::string& metric, const std::vector<Sample>& samples) {
  ScoredAnswers perfect;
  for (const Sample& sample : samples)
    if (sample.expected) perfect.answers.push_back({.scores = score_answer(*sample.expected, "")});
  const std::vector<std::string> names = perfect.names();
  if (!samples.empty() && (metric == "reward" || std::ranges::count(names, metric) > 0)) return;
  throw ConfigError(
      "trainer.validation_metric: no validation row has an answer that `{}` applies to. {}.", printable(metric),
      names.empty() ? "Hold out rows with answers, or use `loss`" : "Choose from loss, " + printable(join(names)));
}

}  // namespace

CacheSize cache_for_evaluation(const Job& job) {
  if (!generates(job)) return {};
  const TrainerConfig& trainer = job.config.trainer;
  const Prompter prompter = prompter_for(job);
  CacheSize cache;
  int64_t count = 0;
  int64_t tokens = 0;
  for (const auto& [name, split] : job.named_splits()) {
    if (!trainer.generates_on(name)) continue;
    const std::vector<Sample> samples = samples_of(split->examples(), prompter, Turns::All);
    if (split == &job.validation && trainer.needs_answers(trainer.validation_metric))
      check_validation_metric(trainer.validation_metric, samples);
    for (const Sample& sample : samples) {
      const int64_t length = std::min(std::ssize(sample.prompt_ids) + sample.most_tokens, prompter.context());
      cache.capacity = std::max(cache.capacity, length);
      tokens += length;
      ++count;
    }
  }
  if (count == 0) return {};
  cache.sequences = std::min(count, kMostEvaluatedAtOnce);
  cache.tokens = cache.capacity + ((cache.sequences - 1) * tokens / count);
  return cache;
}

AnswerEvaluator::AnswerEvaluator(const Job& job, MicroBatchRunner& runner, const BorrowedModel& borrowed)
    : job_(job), runner_(runner), borrowed_(borrowed), prompter_(prompter_for(job)) {
  const TrainerConfig& trainer = job.config.trainer;
  for (const auto& [name, split] : job.named_splits()) {
    if (!trainer.generates_on(name)) continue;
    samples_[name] = samples_of(split->examples(), prompter_, Turns::All);
    add_cells(samples_[name], split->examples(), job.with_chat);
  }
  if (trainer.reinforcement.command.command && !trainer.samples_answers())
    command_.emplace(job.config, borrowed.place, 0);
}

std::optional<ScoredAnswers> AnswerEvaluator::evaluate(const std::string& split, const Examples& examples,
                                                       int64_t rows) {
  std::vector<Sample>& samples = samples_.at(split);
  std::erase_if(samples, [&](const Sample& sample) { return sample.row >= rows; });
  const TokenIds stop_ids = prompter_.stop_ids();
  if (!generator_) generator_.emplace(borrowed_, stop_ids, borrowed_.plan.cache);
  const Sampling greedy{.repetition_penalty = job_.config.generation.repetition_penalty};
  for (int64_t id = 0; id < std::ssize(samples); ++id) {
    if (id % runner_.mesh().data_ranks() == runner_.share())
      generator_->submit({id, samples[id].prompt_ids, samples[id].most_tokens, greedy});
  }
  std::optional<std::vector<TokenIds>> answers = generate_all(*generator_, runner_);
  if (!answers) return std::nullopt;
  for (size_t id = 0; id < samples.size(); ++id) {
    TokenIds& answer = answers->at(id);
    if (answer.back() < 0 || std::ranges::count(stop_ids, answer.back()) > 0) answer.pop_back();
    samples[id].answers[Variant::Tuned] = {prompter_.decode_answer(answer), std::ssize(answer)};
  }
  std::optional<ScoredAnswers> scored =
      score_samples(samples, examples, Variant::Tuned, job_.config, command_ ? &*command_ : nullptr,
                    [&] { return runner_.interrupted(); });
  if (scored) scored->data = fmt::format("the {} split", split);
  return scored;
}

}  // namespace finetune
