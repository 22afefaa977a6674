#include "objective/preference_loss.h"

#include <cmath>

namespace finetune {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
// -log sigmoid(x), whose derivative is -sigmoid(-x).
double logistic_loss(double x) { return std::max(-x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

double log_ratio(const ScoredAnswer& answer) { return answer.score - answer.reference; }
double mean(const ScoredAnswer& answer) { return answer.score / answer.labels; }

RowLoss dpo(const PreferenceConfig& settings, const ScoredAnswer& chosen, const ScoredAnswer& rejected) {
  const double beta = settings.dpo_beta;
  const double margin = beta * (log_ratio(chosen) - log_ratio(rejected));
  if (settings.ipo) {
    const double gap = (log_ratio(chosen) / chosen.labels) - (log_ratio(rejected) / rejected.labels) - (1 / (2 * beta));
    return {gap * gap, 2 * gap / chosen.labels, -2 * gap / rejected.labels, margin};
  }
  const double flipped = settings.dpo_label_smoothing;
  const double slope = beta * (sigmoid(margin) - (1 - flipped));
  return {((1 - flipped) * logistic_loss(margin)) + (flipped * logistic_loss(-margin)), slope, -slope, margin};
}

RowLoss simpo(const PreferenceConfig& settings, const ScoredAnswer& chosen, const ScoredAnswer& rejected) {
  const double margin = settings.simpo_beta * (mean(chosen) - mean(rejected));
  const double slope = -settings.simpo_beta * sigmoid(settings.simpo_gamma - margin);
  return {logistic_loss(margin - settings.simpo_gamma), slope / chosen.labels, -slope / rejected.labels, margin};
}

// With p = exp(mean), the log-odds are mean - log(1 - p), and their derivative is 1 / (1 - p).
RowLoss orpo(const PreferenceConfig& settings, const ScoredAnswer& chosen, const ScoredAnswer& rejected) {
  const auto doubt = [](const ScoredAnswer& answer) { return std::max(-std::expm1(mean(answer)), 1e-7); };
  const double odds = mean(chosen) - mean(rejected) - std::log(doubt(chosen) / doubt(rejected));
  const double slope = -settings.orpo_beta * sigmoid(-odds);
  return {settings.orpo_beta * logistic_loss(odds), slope / (doubt(chosen) * chosen.labels),
          -slope / (doubt(rejected) * rejected.labels), settings.orpo_beta * (mean(chosen) - mean(rejected))};
}

RowLoss kto(const PreferenceConfig& settings, const ScoredRow& row, const PreferenceBatch& batch) {
  RowLoss result;
  // `sign` is 1 for a good answer and -1 for a bad one. Gives the derivative.
  const auto add = [&](const ScoredAnswer& answer, double sign, double weight) {
    const double beta = sign * settings.kto_beta;
    const double loss = sigmoid(beta * (batch.kl - log_ratio(answer)));
    weight *= batch.rows / batch.answers;
    result.loss += weight * loss;
    result.margin += beta * log_ratio(answer);
    return -beta * weight * loss * (1 - loss);
  };
  if (row.chosen) result.d_chosen = add(*row.chosen, 1, settings.desirable_weight);
  if (row.rejected) result.d_rejected = add(*row.rejected, -1, settings.undesirable_weight);
  return result;
}

RowLoss bradley_terry(const ScoredAnswer& chosen, const ScoredAnswer& rejected, double wanted) {
  const double margin = chosen.score - rejected.score;
  return {logistic_loss(margin - wanted), -sigmoid(wanted - margin), sigmoid(wanted - margin), margin};
}

}  // namespace

RowLoss preference_loss(const TrainerConfig& trainer, const ScoredRow& row, const PreferenceBatch& batch) {
  const PreferenceConfig& settings = trainer.preference;
  if (trainer.type == TrainerType::Kto) return kto(settings, row, batch);
  const ScoredAnswer& chosen = row.chosen.value();
  const ScoredAnswer& rejected = row.rejected.value();
  if (trainer.type == TrainerType::Reward) return bradley_terry(chosen, rejected, row.wanted_margin);
  const auto compare = trainer.type == TrainerType::Dpo ? dpo : trainer.type == TrainerType::Simpo ? simpo : orpo;
  RowLoss result = compare(settings, chosen, rejected);
  // The supervised loss on the chosen answer: minus its score, over its own labels or the update's mean number.
  const double weight = (settings.sft_weight + (trainer.type == TrainerType::Orpo ? 1 : 0)) *
                        (settings.sft_by_answer ? 1 / chosen.labels : batch.rows / batch.chosen_labels);
  result.loss -= weight * chosen.score;
  result.d_chosen -= weight;
  return result;
}

}  // namespace finetune
