#pragma once

#include "weights/base_weights.h"

namespace finetune {

// Sums over labels, which passes add to.
struct Scores {
  Tensor loss;
  Tensor correct;  // how many were the likeliest token; may be undefined
};

// The final norm, the vocabulary's matmul and the loss, in chunks of tokens: full logits never exist.
struct Head {
  const ModelSetup& setup;
  const BaseWeights& base;
  ops::Arena& scratch;
  Tensor gradient;  // float32 [vocabulary, hidden], if the head is trained

  static int64_t chunk_tokens(const ModelSetup& setup);

  // In scratch: [tokens, padded vocabulary], before any soft cap.
  Tensor logits(const Tensor& hidden) const;

  // Unless the scale is 0, `hidden` becomes the scaled gradient of the losses' sum.
  void loss(const Tensor& hidden, const Tensor& labels, double gradient_scale, const Scores& scores) const;

 private:
  Tensor logits(const Tensor& hidden, const Tensor& normed) const;
};

}  // namespace finetune
