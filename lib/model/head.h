#pragma once

#include "model/base_weights.h"

namespace finetune {

// The final norm, the vocabulary's product and the loss, in chunks of tokens: full logits never exist.
struct Head {
  const ModelSetup& setup;
  const BaseWeights& base;
  ops::Arena& scratch;

  // In scratch: [tokens, padded vocabulary], before any soft cap.
  Tensor logits(const Tensor& hidden) const;

  // Adds the labels' losses to `total`. Unless the scale is 0, `hidden` becomes the scaled gradient of their sum.
  void loss(const Tensor& hidden, const Tensor& labels, double gradient_scale, const Tensor& total) const;
};

}  // namespace finetune
