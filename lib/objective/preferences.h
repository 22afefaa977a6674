#pragma once

#include "objective/objective.h"
#include "objective/preference_loss.h"
#include "objective/reference.h"

namespace finetune {

// DPO, SimPO, ORPO, KTO and reward models. A pair's answers meet in one pass, where they share their prompt.
class PreferenceObjective final : public Objective {
 public:
  explicit PreferenceObjective(ObjectiveSetup setup);

  std::optional<Effort> accumulate(int64_t update, std::span<const int64_t> rows, double loss_scale,
                                   const Tensor& sums) override;
  Json metrics(std::span<const double> means) const override;
  std::optional<Json> evaluate(const Split& split) override;

  Tensor reference() const override { return reference_ ? reference_->adapter() : Tensor(); }
  NamedTensors state() const override { return reference_ ? reference_->state() : NamedTensors(); }
  void restore(const SafetensorsFile* file) override;

 private:
  std::optional<PreferenceBatch> describe(const Split& split, PassMode mode);
  std::optional<double> estimate_kl(const Split& split, PassMode mode);
  const std::vector<double>* reference_sums(const Split& split, std::span<const int64_t> rows, PassMode mode);
  ScoredRow scored(const Examples& examples, int64_t row, const ValuesByExample& values,
                   const std::vector<double>& reference) const;

  ObjectiveSetup setup_;
  const TrainerConfig& trainer_;
  std::optional<Reference> reference_;
};

}  // namespace finetune
