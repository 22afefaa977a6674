#pragma once

#include "model/head.h"

namespace finetune {

// What a pass is scored by. Packing, recomputation, sharding and pipelining do not depend on it.
class Objective {
 public:
  virtual ~Objective() = default;

  // `states` is the last layer's output at the positions that predict `labels`: [labels, hidden]. If a backward pass
  // follows, the objective overwrites them with their gradient.
  virtual void score(const Head& head, const Tensor& states, const Labels& labels) const = 0;
};

// Cross-entropy on the next token. Every label has the same weight, which is known beforehand, so one sweep of the head
// gives both the loss and its gradient.
class NextTokenLoss final : public Objective {
 public:
  // For evaluation.
  explicit NextTokenLoss(Scores sums) : sums_(std::move(sums)) {}
  // `label_weight` is the loss scale over the update's count of labels, on all ranks.
  NextTokenLoss(Scores sums, double label_weight) : sums_(std::move(sums)), label_weight_(label_weight) {}

  void score(const Head& head, const Tensor& states, const Labels& labels) const override {
    head.loss(states, labels, label_weight_, sums_);
  }

 private:
  Scores sums_;
  double label_weight_ = 0;
};

}  // namespace finetune
