#pragma once

#include "objective/policy_loss.h"
#include "objective/reference.h"
#include "objective/rewards.h"
#include "objective/sampler.h"

namespace finetune {

// What sampling could use, for that many prompts on a rank.
CacheSize cache_for_sampling(const Config& config, int64_t prompts, int64_t longest_row);

// GRPO and PPO. A batch of prompts is answered and rewarded, and then serves one or more updates.
class ReinforcementObjective final : public Objective {
 public:
  explicit ReinforcementObjective(ObjectiveSetup setup);

  std::optional<Effort> accumulate(int64_t update, std::span<const int64_t> rows, double loss_scale,
                                   const Tensor& sums) override;
  Json metrics(std::span<const double> means) const override;
  // On the likeliest answers. The loss is minus their mean reward.
  std::optional<Json> evaluate(const Split& split) override;

  Tensor reference() const override { return reference_.adapter(); }
  NamedTensors state() const override;
  void restore(const SafetensorsFile* file) override;

 private:
  struct Batch {
    int64_t index = -1;
    std::vector<Rollout> rollouts;  // empty if the model's output is not finite
    std::vector<int64_t> prompts_by_rank;
    Json metrics;
  };

  std::optional<Batch> roll_out(const Examples& prompts, std::span<const int64_t> rows, const Sampling& sampling,
                                int64_t group, uint64_t seed);
  Packer pack(const Batch& batch) const;
  bool set_advantages(Batch& batch);

  ObjectiveSetup setup_;
  const TrainerConfig& trainer_;
  int64_t longest_row_;
  Prompter prompter_;
  TokenIds stop_ids_;
  Reference reference_;
  Rewards rewards_;
  std::optional<Sampler> sampler_;
  Batch batch_;
  int64_t batches_without_spread_ = 0;
};

}  // namespace finetune
