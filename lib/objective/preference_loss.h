#pragma once

#include <optional>

#include "config/config.h"

// The losses on preferences, as docs/objectives.md states them, with their derivatives.
namespace finetune {

struct ScoredAnswer {
  double score;      // the sum of its labels' log-probabilities, or its reward
  double reference;  // that sum under the model as the run began
  double labels;
};

// A pair has both, and one of KTO's single answers only one.
struct ScoredRow {
  std::optional<ScoredAnswer> chosen;
  std::optional<ScoredAnswer> rejected;
  double wanted_margin = 0;  // a reward model's, from the data
};

// What a row's loss takes from the rest of its update.
struct PreferenceBatch {
  double rows = 0;
  double answers = 0;
  double chosen_labels = 0;
  double kl = 0;  // KTO's z
};

// The update's loss is the mean of these over its rows.
struct RowLoss {
  double loss = 0;
  double d_chosen = 0;  // by the score
  double d_rejected = 0;
  double margin = 0;  // of the implicit rewards; above 0 where the preference is met
};

RowLoss preference_loss(const TrainerConfig& trainer, const ScoredRow& row, const PreferenceBatch& batch);

}  // namespace finetune
