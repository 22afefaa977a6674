#pragma once

#include "objective/objective.h"

// Learning from preferences: DPO, SimPO, ORPO, KTO and reward models.
namespace finetune {

struct ScoredAnswer {
  double score;      // the sum of the labels' log-probabilities, or a reward model's score
  double reference;  // the same sum under the reference model
  double labels;
};

// A pair has both answers. An unpaired row of KTO has one.
struct ScoredRow {
  std::optional<ScoredAnswer> chosen;
  std::optional<ScoredAnswer> rejected;
  double wanted_margin = 0;  // for a reward model, from the data
};

// The totals of a step that a row's loss depends on.
struct PreferenceBatch {
  double rows = 0;
  double answers = 0;
  double chosen_labels = 0;
  double kl = 0;  // KTO's reference point z
};

// A step's loss is the mean of `loss` over the step's rows.
struct RowLoss {
  double loss = 0;
  double d_chosen = 0;  // the derivative with respect to the answer's score
  double d_rejected = 0;
  double margin = 0;  // between the implicit rewards; above 0 if the model agrees with the preference
};

// The losses as docs/objectives.md states them.
using PreferenceLoss = RowLoss(const PreferenceConfig& settings, const ScoredRow& row, const PreferenceBatch& batch);
PreferenceLoss dpo_loss, simpo_loss, orpo_loss, kto_loss, bradley_terry_loss;

// A pair's two answers run in one micro-batch, where they share their prompt.
std::unique_ptr<Objective> make_preferences(const ObjectiveSetup& setup, PreferenceLoss* loss);

}  // namespace finetune
