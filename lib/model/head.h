#pragma once

#include "weights/base_weights.h"

namespace finetune {

// Sums over labels, which passes add to.
struct Scores {
  Tensor loss;
  Tensor correct;  // how many were the likeliest token; may be undefined
};

// int64 [labels].
struct Labels {
  Tensor ids;
  Tensor counts;  // of the rows that share each, by which it is weighted; undefined if all are 1
};

// What turns the last layer's output into the model's.
class Head {
 public:
  virtual ~Head() = default;

  // [tokens, outputs], in scratch, from `hidden`: [tokens, hidden].
  virtual Tensor logits(const Tensor& hidden) const = 0;
  // Adds the labels' losses to `scores`. Unless `gradient_scale` is 0, `hidden` becomes their scaled gradient.
  virtual void loss(const Tensor& hidden, const Labels& labels, double gradient_scale, const Scores& scores) const = 0;
};

// The final norm, lm_head and the cross-entropy, in chunks of tokens: full logits never exist.
class VocabularyHead final : public Head {
 public:
  // `gradient` is float32 [vocabulary, hidden], if lm_head is trained.
  VocabularyHead(const ModelSetup& setup, const BaseWeights& base, ops::Arena& scratch, Tensor gradient = {})
      : setup_(setup), base_(base), scratch_(scratch), gradient_(std::move(gradient)) {}

  static int64_t chunk_tokens(const ModelSetup& setup);

  // With the vocabulary's padding, and before any soft cap.
  Tensor logits(const Tensor& hidden) const override;
  void loss(const Tensor& hidden, const Labels& labels, double gradient_scale, const Scores& scores) const override;

 private:
  Tensor logits(const Tensor& hidden, const Tensor& normed) const;

  const ModelSetup& setup_;
  const BaseWeights& base_;
  ops::Arena& scratch_;
  Tensor gradient_;
};

}  // namespace finetune
