#pragma once

#include "objective/objective.h"

namespace finetune {

// Supervised training: the mean cross-entropy over the labels. A classifier trains so too, and has further scores.
class NextTokenObjective final : public Objective {
 public:
  explicit NextTokenObjective(ObjectiveSetup setup) : setup_(std::move(setup)) {}

  std::optional<Effort> accumulate(int64_t update, std::span<const int64_t> rows, double loss_scale,
                                   const Tensor& sums) override;
  void look_ahead(int64_t update, std::span<const int64_t> rows) override;
  std::optional<Json> evaluate(const Split& split) override;

 private:
  ObjectiveSetup setup_;
  int64_t prepared_update_ = -1;
  Work prepared_;
};

}  // namespace finetune
