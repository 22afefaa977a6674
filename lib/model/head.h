#pragma once

#include "model/embeddings.h"

// What turns the last layer's output into the model's. `hidden` is [labels, hidden] throughout.
namespace finetune {

// Sums over labels, which passes add to.
struct Scores {
  Tensor loss;
  Tensor correct;  // how many were the likeliest token; may be undefined
};

// Both are [labels].
struct Labels {
  Tensor ids;
  Tensor weights;  // undefined if all are 1
  double temperature = 1;
};

// The final norm, lm_head and the cross-entropy, in chunks of tokens: full logits never exist.
class VocabularyHead {
 public:
  VocabularyHead(const ModelSetup& setup, const BaseWeights& base, ops::Arena& scratch, HeadAdapter adapter)
      : setup_(setup), base_(base), scratch_(scratch), adapter_(std::move(adapter)) {}

  static int64_t chunk_tokens(const ModelSetup& setup);
  bool is_trained() const { return adapter_.is_trained(); }

  // In scratch, with the vocabulary's padding, and before any soft cap.
  Tensor logits(const Tensor& hidden) const;
  // Writes each label's loss, unweighted, to float32 `losses`. Unless `gradient_scale` is 0, `hidden` becomes the
  // scaled gradient of their weighted sum. `correct` is as in Scores.
  void sweep(const Tensor& hidden, const Labels& labels, double gradient_scale, const Tensor& losses,
             const Tensor& correct = {}) const;
  // The same, adding that sum to `scores`.
  void loss(const Tensor& hidden, const Labels& labels, double gradient_scale, const Scores& scores) const;

 private:
  // One chunk's values, in scratch.
  struct Chunk {
    Tensor normed;
    Tensor logits;
    ops::Dropout dropout;  // this and the rest are LoRA's
    Tensor dropped;        // `normed` itself, without dropout
    Tensor lora_down;
  };

  Chunk forward(const Tensor& hidden, ops::RowRange rows, double temperature) const;
  void backward(const Chunk& chunk, const Tensor& weights, const Tensor& hidden) const;

  const ModelSetup& setup_;
  const BaseWeights& base_;
  ops::Arena& scratch_;
  HeadAdapter adapter_;
};

// The final norm, and a linear map to one number without a bias: a reward or a value.
class ScalarHead {
 public:
  // `weight` and `gradient` are float32 [1, hidden]; there is no gradient without training.
  ScalarHead(const ModelSetup& setup, const BaseWeights& base, ops::Arena& scratch, Tensor weight, Tensor gradient)
      : setup_(setup), base_(base), scratch_(scratch), weight_(std::move(weight)), gradient_(std::move(gradient)) {}

  // `values` and `d_values` are float32 [labels].
  void forward(const Tensor& hidden, const Tensor& values) const;
  // `hidden` becomes its gradient.
  void backward(const Tensor& hidden, const Tensor& d_values) const;

 private:
  const ModelSetup& setup_;
  const BaseWeights& base_;
  ops::Arena& scratch_;
  Tensor weight_;
  Tensor gradient_;
};

}  // namespace finetune
