#include "objective/reinforcement.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>

#include "base/strings.h"
#include "data/order.h"
#include "generate/generator.h"
#include "kernels/random.h"
#include "objective/answers.h"
#include "objective/evaluation.h"

namespace finetune {

// These names are part of a checkpoint's format.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Rollout, row, tokens, reward, reference, sampled, advantages, values, returns)

namespace {

constexpr const char* kBatchKey = "sampled_batch";
constexpr int64_t kMostAnswersAtOnce = 256;
constexpr size_t kShownBytes = 1000;
constexpr int64_t kBatchesBeforeWarning = 3;

class ReinforcementObjective final : public Objective {
 public:
  explicit ReinforcementObjective(ObjectiveSetup setup)
      : setup_(std::move(setup)),
        longest_row_(std::max(setup_.borrowed.plan.cache.capacity,
                              longest_example(setup_.config, setup_.runner.model().setup().architecture,
                                              setup_.training.examples(), {}))),
        prompter_(setup_.config, setup_.text, Prompter(setup_.config, setup_.text, setup_.taught).answer_tokens()) {}

  std::optional<Effort> accumulate(int64_t step, std::span<const int64_t> rows, double loss_scale,
                                   const Tensor& sums) override {
    if (const int64_t index = step / trainer_.iterations(); index != batch_.index) {
      std::optional<Batch> fresh =
          roll_out(setup_.training.examples(), rows, Sampling::of(setup_.config.generation),
                   trainer_.answers_per_prompt(), kernels::hash_combine(setup_.config.random_seed, index));
      if (fresh && fresh->rollouts.empty()) {
        sums.fill_(NAN);
        return Effort{.terms = 1};
      }
      if (!fresh || !set_advantages(*fresh)) return std::nullopt;
      batch_ = *std::move(fresh);
      batch_.index = index;
    }

    const Packer packer = pack(batch_);
    const Work work = setup_.runner.prepare(packer, ascending(packer.examples().size()));
    std::array<double, kSums> own{};
    const auto differentiate = [&](const ValuesByExample& values) {
      ValuesByExample derivatives;
      for (const auto& [index, now] : values) {
        PolicyLoss loss =
            policy_loss(trainer_, batch_.rollouts[index], now, loss_scale / static_cast<double>(work.labels));
        own[0] += loss.loss;
        own[1] += loss.kl;
        derivatives[index] = std::move(loss.derivatives);
      }
      return derivatives;
    };
    setup_.runner.run(work, ForwardMode::training_with(0),
                      HostLoss(differentiate, setup_.config.generation.temperature));
    sums.add_(at::tensor(own, at::kDouble).to(sums.options()));
    const bool first = step % trainer_.iterations() == 0;  // a batch's rows count once
    return Effort{first ? batch_.prompts_by_rank : std::vector<int64_t>(), work.tokens, work.computed_tokens,
                  work.labels};
  }

  Json metrics(std::span<const double> means) const override {
    Json all = batch_.metrics;
    all["kl"] = trainer_.policy().beta > 0 ? Json(means[1]) : Json();
    return all;
  }

  // The loss is minus the mean reward of the greedy answers.
  std::optional<Json> evaluate(const Split& split) override {
    const Examples& prompts = split.packer.examples();
    Sampling sampling = Sampling::of(setup_.config.generation);
    if (!split.thorough) sampling.temperature = 0;  // `finetune evaluate` is greedy too, unless asked to sample
    MeanLoss mean;
    double tokens = 0;
    const bool finished = for_blocks(split, [&](std::span<const int64_t> rows) {
      const std::optional<Batch> batch =
          roll_out(prompts, rows, sampling, 1, kernels::hash_combine(~setup_.config.random_seed, rows[0]));
      if (!batch) return false;
      if (batch->rollouts.empty()) mean.add(0, NAN, 1);
      for (const Rollout& rollout : batch->rollouts) {
        if (std::isnan(rollout.reward)) continue;
        mean.add(prompts.tag(rollout.row).dataset, -rollout.reward, 1);
        tokens += static_cast<double>(rollout.tokens.size());
      }
      return true;
    });
    if (!finished) return std::nullopt;
    if (mean.terms() == 0) {
      throw ObjectiveError(ExitCode::BadInput,
                           fmt::format("the reward command abstained on every answer to the {} rows, "
                                       "so they have no score. Give rows that the command can score.",
                                       split.name));
    }
    Json scores = mean.to_json(setup_.config);
    scores["reward"] = 0 - scores["loss"].get<double>();
    scores["response_tokens"] = tokens / mean.terms();
    return scores;
  }

  Tensor reference() const override { return reference_.adapter(); }

  // A checkpoint may fall between two steps on one sampled batch, and so holds the batch.
  NamedTensors state() const override {
    std::string text =
        dump_json(Json{{"index", batch_.index}, {"rollouts", batch_.rollouts}, {"metrics", batch_.metrics}});
    return {{kBatchKey, at::from_blob(text.data(), {std::ssize(text)}, at::kByte).clone()}};
  }

  void restore(const SafetensorsFile* file) override {
    Group& group = setup_.runner.group();
    const Json stored =
        group.broadcast(file != nullptr ? Json::parse(bytes_of(file->tensors().at(kBatchKey))) : Json());
    if (stored.is_null()) return;
    batch_ = {stored["index"], stored["rollouts"], std::vector<int64_t>(group.size()), stored["metrics"]};
    batch_.prompts_by_rank[0] = std::ssize(batch_.rollouts) / trainer_.answers_per_prompt();
  }

 private:
  struct Batch {
    int64_t index = -1;
    std::vector<Rollout> rollouts;  // empty if the model's output is not finite
    std::vector<int64_t> prompts_by_rank;
    Json metrics;
  };

  // Samples `group` answers to each prompt from the weights in training, and rewards them. A prompt's answers are
  // sampled in one share. An answer's random draws depend only on the seed and on the answer's place in the batch.
  std::optional<Batch> roll_out(const Examples& prompts, std::span<const int64_t> rows, const Sampling& sampling,
                                int64_t group, uint64_t seed) {
    const CacheSize cache{std::min(std::ssize(rows), kMostAnswersAtOnce), longest_row_};
    if (!generator_) generator_.emplace(setup_.borrowed, stop_ids_, cache);
    const Mesh& mesh = setup_.runner.mesh();
    Batch batch{.prompts_by_rank = std::vector<int64_t>(setup_.runner.group().size())};
    for (int64_t id = 0; id < std::ssize(rows) * group; ++id) {
      const auto share = static_cast<int>(id / group % mesh.data_ranks());
      batch.prompts_by_rank[mesh.first_rank_of(share)] += id % group == 0 ? 1 : 0;
      if (share != setup_.runner.share()) continue;
      const std::span<const int32_t> prompt = prompt_of(prompts[rows[id / group]]);
      generator_->submit({id, TokenIds(prompt.begin(), prompt.end()), setup_.config.generation.max_new_tokens.value(),
                          sampling, kernels::hash_combine(seed, id)});
    }
    auto answers = generate_all(*generator_, setup_.runner);
    if (!answers) return std::nullopt;
    if (std::ranges::any_of(*answers, [](const TokenIds& answer) { return answer.back() < 0; })) return batch;

    std::vector<Response> responses;
    double tokens = 0;
    double truncated = 0;
    for (TokenIds& answer : *answers) {
      const int64_t row = rows[responses.size() / group];
      const std::span text = std::span(answer).first(answer.size() - std::ranges::count(stop_ids_, answer.back()));
      responses.push_back({PromptRow::of(prompts, row), prompter_.decode(prompt_of(prompts[row])),
                           prompter_.decode_answer(text), std::ssize(text)});
      tokens += static_cast<double>(answer.size());
      truncated += text.size() == answer.size() ? 1 : 0;
      batch.rollouts.push_back({row, std::move(answer)});
    }
    const std::optional<std::vector<double>> rewards =
        rewards_.score(responses, [&] { return setup_.runner.interrupted(); });
    if (!rewards) return std::nullopt;
    for (size_t i = 0; i < responses.size(); ++i) batch.rollouts[i].reward = (*rewards)[i];
    const auto [mean, deviation] = spread_of(*rewards);
    batch.metrics = {{"reward", mean},
                     {"reward_std", deviation},
                     {"response_tokens", tokens / static_cast<double>(responses.size())},
                     {"truncated_share", truncated / static_cast<double>(responses.size())},
                     {"sample",
                      {{"prompt", utf8_suffix(responses[0].prompt, kShownBytes)},
                       {"response", utf8_prefix(responses[0].text, kShownBytes)},
                       {"reward", rewards->front()}}}};
    return batch;
  }

  // The packer then finds that a group's answers share their prompt.
  Packer pack(const Batch& batch) const {
    ExamplesBuilder examples;
    for (const Rollout& rollout : batch.rollouts)
      add_answered(prompt_of(setup_.training.examples()[rollout.row]), rollout.tokens, examples);
    return setup_.training.with(std::move(examples).finish());
  }

  // False if a rank was interrupted.
  bool set_advantages(Batch& batch) {
    const Packer packer = pack(batch);
    const RowList all = ascending(packer.examples().size());
    const double temperature = setup_.config.generation.temperature;
    const bool ppo = trainer_.objective().value_head();
    const RowList none;
    auto reference =
        reference_.score(packer, trainer_.policy().beta > 0 ? all : none, ForwardMode::like_training(), temperature);
    auto policy = setup_.runner.score(packer, ppo || trainer_.iterations() > 1 ? all : none,
                                      ForwardMode::like_training(), temperature);
    if (!reference || !policy) return false;
    for (auto& [index, own] : *reference) batch.rollouts[index].reference = std::move(own.log_probabilities);
    for (auto& [index, own] : *policy) {
      batch.rollouts[index].sampled = std::move(own.log_probabilities);
      if (ppo) batch.rollouts[index].values = std::move(own.scalars);
    }
    if (ppo) {
      set_estimated_advantages(batch.rollouts, trainer_.reinforcement);
      return true;
    }
    const int64_t without_spread = set_group_advantages(batch.rollouts, trainer_.answers_per_prompt());
    batch.metrics["groups_without_spread"] = without_spread;
    batches_without_spread_ =
        without_spread * trainer_.answers_per_prompt() == std::ssize(all) ? batches_without_spread_ + 1 : 0;
    if (batches_without_spread_ == kBatchesBeforeWarning) {
      log::warning(
          "in {} batches in a row, all the answers to each prompt had the same reward, which teaches nothing. "
          "Try a reward that gives partial credit, more trainer.grpo_num_generations, or a higher temperature.",
          kBatchesBeforeWarning);
    }
    return true;
  }

  ObjectiveSetup setup_;
  const TrainerConfig& trainer_ = setup_.config.trainer;
  int64_t longest_row_;
  Prompter prompter_;
  TokenIds stop_ids_ = prompter_.stop_ids();
  Reference reference_{setup_.runner};
  Rewards rewards_{setup_.config, setup_.borrowed.place, longest_row_};
  std::optional<Generator> generator_;  // made on first use, once the model is prepared
  Batch batch_;
  int64_t batches_without_spread_ = 0;
};

}  // namespace

std::unique_ptr<Objective> make_reinforcement(const ObjectiveSetup& setup) {
  return std::make_unique<ReinforcementObjective>(setup);
}

CacheSize cache_for_sampling(const Config& config, int64_t prompts, int64_t longest_row) {
  const int64_t group = config.trainer.answers_per_prompt();
  const int64_t slots = std::min(prompts * group, kMostAnswersAtOnce);
  const int64_t answer = std::min(config.generation.max_new_tokens.value(), longest_row);
  return {slots, longest_row, (slots * answer) + (((slots + group - 1) / group) * (longest_row - answer + group))};
}

}  // namespace finetune
