#pragma once

#include <span>

#include "config/config.h"
#include "model/loss.h"

// GRPO's and PPO's mathematics, as docs/objectives.md states it.
namespace finetune {

// A sampled answer, with all that its loss takes as given. The vectors are by token.
struct Rollout {
  int64_t row = 0;
  std::vector<int32_t> tokens;   // with the stop token, if it came to one
  double reward = 0;             // NaN where every reward abstained, until the advantages are set
  std::vector<float> reference;  // log-probabilities; empty where the loss has no use for them
  std::vector<float> sampled;    // the policy's, when it sampled. Empty if it has not changed since
  std::vector<float> advantages;
  std::vector<float> values;  // PPO's when it sampled, like the next
  std::vector<float> returns;
};

struct Spread {
  double mean;
  double deviation;  // the sample's; 0 of one value
};
// Of the values that are not NaN. With none, the mean is NaN.
Spread spread_of(std::span<const double> all);

// Within each run of `group` answers; 0 for one with no reward. Gives the number of groups whose rewards are all equal.
int64_t set_group_advantages(std::span<Rollout> batch, int64_t group);
// The generalised advantage estimate and the returns; the advantages are then whitened over the batch. An answer with
// no reward gets the batch's mean.
void set_estimated_advantages(std::span<Rollout> batch, const ReinforcementConfig& settings);

// Sums over an answer's tokens.
struct PolicyLoss {
  double loss = 0;
  double kl = 0;
  LabelValues derivatives;  // times `scale`
};

PolicyLoss policy_loss(const TrainerConfig& trainer, const Rollout& rollout, const LabelValues& now, double scale);

}  // namespace finetune
