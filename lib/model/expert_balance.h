#pragma once

#include "base/json.h"
#include "weights/model_setup.h"

namespace finetune {

// How evenly a step uses the experts, and the auxiliary loss that evens their use out.
//
// Over all n of the step's tokens in all layers with experts, let f[e] be the times that expert e was chosen, over n,
// and P[e] its mean probability. The loss is E <f, P>, which is k under perfect balance. Only P has a gradient, and
// that depends on f of the whole step. So under this loss a step first runs forward, on all ranks, just to count.
class ExpertBalance {
 public:
  // The number of sums: each layer's counts, and then the probabilities. A dense model has none.
  static int64_t size(const ModelSetup& setup);

  // `sums` is float32 [size].
  ExpertBalance(const ModelSetup& setup, Tensor sums, ops::Arena& arena);

  const Tensor& sums() const { return sums_; }
  Tensor counts(int64_t layer) const { return sums_.narrow(0, layer * experts_.count, experts_.count); }
  // These two are float32 [E], and undefined without the loss. A slope is the gradient of a token's probability.
  Tensor probabilities() const { return slopes_.defined() ? counts(depth_) : Tensor(); }
  const Tensor& slopes() const { return slopes_; }

  void set_loss_scale(double scale) { loss_scale_ = scale; }
  // Turns the sums over all ranks into the slopes, and clears the sums. The host does not wait.
  void set_slopes() const;

  // These two take a host's copy of the sums over all ranks. The loss includes its coefficient.
  double loss(const Tensor& sums) const;
  Json metrics(const Tensor& sums) const;

 private:
  Tensor by_layer(const Tensor& sums) const { return sums.view({-1, experts_.count}).narrow(0, 0, depth_); }

  ExpertsSpec experts_;
  int64_t depth_;
  double coefficient_;
  double loss_scale_ = 1;
  Tensor sums_;
  Tensor slopes_;
};

}  // namespace finetune
