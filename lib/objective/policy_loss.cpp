#include <numeric>

#include "objective/reinforcement.h"

namespace finetune {

Spread spread_of(std::span<const double> all) {
  std::vector<double> values(all.begin(), all.end());
  std::erase_if(values, [](double value) { return std::isnan(value); });
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  return {mean, std::sqrt(squares / std::max(count - 1, 1.0))};
}

int64_t set_group_advantages(std::span<Rollout> batch, int64_t group) {
  int64_t without_spread = 0;
  for (size_t first = 0; first < batch.size(); first += group) {
    std::vector<double> rewards;
    for (const Rollout& rollout : batch.subspan(first, group))
      if (!std::isnan(rollout.reward)) rewards.push_back(rollout.reward);
    const bool equal = rewards.empty() || std::ranges::min(rewards) == std::ranges::max(rewards);
    const auto [mean, deviation] = spread_of(rewards);
    without_spread += equal ? 1 : 0;
    for (Rollout& rollout : batch.subspan(first, group)) {
      const bool abstained = std::isnan(rollout.reward);
      if (abstained) rollout.reward = 0;
      rollout.advantages.assign(
          rollout.tokens.size(),
          equal || abstained ? 0 : static_cast<float>((rollout.reward - mean) / (deviation + 1e-4)));
    }
  }
  return without_spread;
}

void set_estimated_advantages(std::span<Rollout> batch, const ReinforcementConfig& settings) {
  std::vector<double> rewards;
  for (const Rollout& rollout : batch) rewards.push_back(rollout.reward);
  const double usual = spread_of(rewards).mean;
  std::vector<double> all;
  for (Rollout& rollout : batch) {
    if (std::isnan(rollout.reward)) rollout.reward = std::isnan(usual) ? 0 : usual;
    const size_t count = rollout.tokens.size();
    rollout.advantages.resize(count);
    rollout.returns.resize(count);
    double advantage = 0;
    for (size_t t = count; t-- > 0;) {
      const double penalty =
          rollout.reference.empty() ? 0 : settings.ppo.beta * (rollout.reference[t] - rollout.sampled[t]);
      const double ahead = t + 1 == count ? rollout.reward : settings.gamma * rollout.values[t + 1];
      advantage = penalty + ahead - rollout.values[t] + (settings.gamma * settings.lambda * advantage);
      rollout.advantages[t] = static_cast<float>(advantage);
      rollout.returns[t] = static_cast<float>(advantage + rollout.values[t]);
      all.push_back(advantage);
    }
  }
  const auto [mean, deviation] = spread_of(all);
  for (Rollout& rollout : batch) {
    for (float& advantage : rollout.advantages)
      advantage = static_cast<float>((advantage - mean) / std::sqrt((deviation * deviation) + 1e-8));
  }
}

// A token has no gradient where the clipped term is the active term of the min or the max.
PolicyLoss policy_loss(const TrainerConfig& trainer, const Rollout& rollout, const LabelValues& now, double scale) {
  const auto [beta, epsilon, iterations] = trainer.policy();
  const bool ppo = trainer.objective().value_head();
  PolicyLoss result;
  for (size_t t = 0; t < rollout.tokens.size(); ++t) {
    const double log_probability = now.log_probabilities[t];
    const double ratio = rollout.sampled.empty() ? 1 : std::exp(log_probability - rollout.sampled[t]);
    const double gain = ratio * rollout.advantages[t];
    const double clipped_gain = std::clamp(ratio, 1 - epsilon, 1 + epsilon) * rollout.advantages[t];
    result.loss -= std::min(gain, clipped_gain);
    double d_log_probability = gain <= clipped_gain ? -gain : 0;

    const double delta = rollout.reference.empty() ? 0 : rollout.reference[t] - log_probability;
    const double kl = std::expm1(delta) - delta;
    result.kl += kl;
    double d_value = 0;
    if (ppo) {
      const double value = now.scalars[t];
      const double error = value - rollout.returns[t];
      const double clipped_error =
          std::clamp(value, rollout.values[t] - epsilon, rollout.values[t] + epsilon) - rollout.returns[t];
      const double weight = trainer.reinforcement.value_weight;
      result.loss += weight * std::max(error * error, clipped_error * clipped_error) / 2;
      d_value = std::abs(error) >= std::abs(clipped_error) ? weight * error : 0;
    } else {
      result.loss += beta * kl;
      d_log_probability -= beta * std::expm1(delta);
    }
    if (!std::isfinite(log_probability)) result.loss = NAN;
    result.derivatives.log_probabilities.push_back(static_cast<float>(scale * d_log_probability));
    result.derivatives.scalars.push_back(static_cast<float>(scale * d_value));
  }
  return result;
}

}  // namespace finetune
