#pragma once

#include "objective/rewards.h"

// GRPO and PPO. A batch of prompts is answered and rewarded, and then serves one or more steps. policy_loss.cpp has the
// mathematics, as docs/objectives.md states it.
namespace finetune {

std::unique_ptr<Objective> make_reinforcement(const ObjectiveSetup& setup);

// The largest KV cache that sampling could use, for that many prompts on a rank.
CacheSize cache_for_sampling(const Config& config, int64_t prompts, int64_t longest_row);

// A sampled answer, with everything that its loss treats as constant. The vectors have one entry per token.
struct Rollout {
  int64_t row = 0;
  std::vector<int32_t> tokens;   // with the stop token, if the answer reached one
  double reward = 0;             // NaN if every reward abstained, until the advantages are set
  std::vector<float> reference;  // the reference model's log-probabilities; empty if the loss does not use them
  std::vector<float> sampled;    // the policy's log-probabilities at sampling; empty if the policy is still the same
  std::vector<float> advantages;
  std::vector<float> values;   // PPO only: the value head's output at sampling
  std::vector<float> returns;  // PPO only
};

struct Spread {
  double mean;       // NaN if there are no values
  double deviation;  // the sample standard deviation; 0 for one value
};
// Ignores NaN.
Spread spread_of(std::span<const double> all);

// GRPO: normalises the rewards within each `group` of consecutive answers. An answer without a reward gets the
// advantage 0. Returns the number of groups whose rewards are all equal.
int64_t set_group_advantages(std::span<Rollout> batch, int64_t group);
// PPO: sets the returns and the generalised advantage estimates, and whitens the advantages over the batch. An answer
// without a reward gets the batch's mean reward.
void set_estimated_advantages(std::span<Rollout> batch, const ReinforcementConfig& settings);

// Sums over an answer's tokens.
struct PolicyLoss {
  double loss = 0;
  double kl = 0;
  LabelValues derivatives;  // times `scale`
};
PolicyLoss policy_loss(const TrainerConfig& trainer, const Rollout& rollout, const LabelValues& now, double scale);

}  // namespace finetune
