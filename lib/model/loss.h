#pragma once

#include <functional>
#include <map>

#include "data/packing.h"
#include "model/head.h"

namespace finetune {

// The end of a pass, on the last stage.
struct PassOutput {
  const Pass& pass;
  Tensor states;  // the last layer's output at the positions that predict the labels: [labels, hidden]
  Labels labels;  // weighted by how many examples share each
  bool training;
  std::optional<VocabularyHead> vocabulary;  // a reward model has none
  std::optional<ScalarHead> scalar;
  ops::Arena& scratch;
};

// What a pass is scored by. Packing, recomputation, sharding and pipelining do not depend on it.
class PassLoss {
 public:
  virtual ~PassLoss() = default;

  // In training, it overwrites the states with their gradient.
  virtual void score(const PassOutput& output) const = 0;
};

// Cross-entropy on the next token. Every label has the same weight, which is known beforehand, so the host never waits.
class NextTokenLoss final : public PassLoss {
 public:
  // For evaluation.
  explicit NextTokenLoss(Scores sums) : sums_(std::move(sums)) {}
  // `label_weight` is the loss scale over the update's count of labels, on all ranks.
  NextTokenLoss(Scores sums, double label_weight) : sums_(std::move(sums)), label_weight_(label_weight) {}

  void score(const PassOutput& output) const override {
    output.vocabulary.value().loss(output.states, output.labels, label_weight_, sums_);
  }

 private:
  Scores sums_;
  double label_weight_ = 0;
};

// What the heads give for each label of an example, or the loss's derivatives by those. Zeros where there is no head.
struct LabelValues {
  std::vector<float> log_probabilities;
  std::vector<float> scalars;
};
using ValuesByExample = std::map<int64_t, LabelValues>;

// Any loss that the host can work out from a pass's values. The host waits for those, once a pass.
class HostLoss final : public PassLoss {
 public:
  // Gives the derivatives, with the loss scale in them. Without training it may give nothing.
  using Differentiate = std::function<ValuesByExample(const ValuesByExample&)>;

  explicit HostLoss(Differentiate differentiate, double temperature = 1)
      : differentiate_(std::move(differentiate)), temperature_(temperature) {}

  void score(const PassOutput& output) const override;

 private:
  void replace_by_weights(const Pass& pass, const Tensor& numbers) const;

  Differentiate differentiate_;
  double temperature_;
};

}  // namespace finetune
