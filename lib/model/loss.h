#pragma once

#include <functional>
#include <map>

#include "data/packing.h"
#include "model/embeddings.h"

namespace finetune {

// The heads and the losses, which turn the last layer's output into its gradient. `hidden` is [labels, hidden]
// throughout.

// Sums over labels, which micro-batches add to.
struct Scores {
  Tensor loss;
  Tensor correct;  // how many labels were the likeliest token; may be undefined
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

  // The logits, in scratch, with the vocabulary's padding, and before any soft cap.
  Tensor logits(const Tensor& hidden) const;
  // Writes each label's loss, unweighted, to float32 `losses`. Unless `gradient_scale` is 0, `hidden` becomes the
  // scaled gradient of their weighted sum. `correct` is as in Scores.
  void sweep(const Tensor& hidden, const Labels& labels, double gradient_scale, const Tensor& losses,
             const Tensor& correct = {}) const;
  // Like sweep, and adds the weighted sum to `scores`.
  void loss(const Tensor& hidden, const Labels& labels, double gradient_scale, const Scores& scores) const;

 private:
  // One chunk's values, in scratch.
  struct Chunk {
    Tensor normed;
    Tensor logits;
    ops::Dropout dropout;  // the fields from here on are LoRA's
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

// The end of a forward pass, on the last stage.
struct LossInput {
  const MicroBatch& micro_batch;
  Tensor states;  // the last layer's output at the positions that predict the labels: [labels, hidden]
  Labels labels;  // weighted by how many examples share each
  bool training;
  std::optional<VocabularyHead> vocabulary;  // a reward model has none
  std::optional<ScalarHead> scalar;
  ops::Arena& scratch;
};

// Scores a micro-batch. Packing, gradient checkpointing, sharding and pipelining do not depend on the loss.
class LossFunction {
 public:
  virtual ~LossFunction() = default;

  // In training, overwrites the states with their gradient.
  virtual void score(const LossInput& output) const = 0;
};

// Cross-entropy on the next token. Every label has the same weight, which is known beforehand, so the host never waits.
class NextTokenLoss final : public LossFunction {
 public:
  // For evaluation.
  explicit NextTokenLoss(Scores sums) : sums_(std::move(sums)) {}
  // `label_weight` is the loss scale over the step's count of labels, on all ranks.
  NextTokenLoss(Scores sums, double label_weight) : sums_(std::move(sums)), label_weight_(label_weight) {}

  void score(const LossInput& output) const override {
    output.vocabulary.value().loss(output.states, output.labels, label_weight_, sums_);
  }

 private:
  Scores sums_;
  double label_weight_ = 0;
};

// What the heads give for each label of an example, or the loss's derivatives by those values. Zeros where there is no
// head.
struct LabelValues {
  std::vector<float> log_probabilities;
  std::vector<float> scalars;
};
using ValuesByExample = std::map<int64_t, LabelValues>;

// Any loss that the host can work out from a micro-batch's values. The host waits once for each micro-batch.
class HostLoss final : public LossFunction {
 public:
  // Gives the derivatives, with the loss scale in them. The result may be empty outside training.
  using Differentiate = std::function<ValuesByExample(const ValuesByExample&)>;

  explicit HostLoss(Differentiate differentiate, double temperature = 1)
      : differentiate_(std::move(differentiate)), temperature_(temperature) {}

  void score(const LossInput& output) const override;

 private:
  void replace_by_weights(const MicroBatch& micro_batch, const Tensor& numbers) const;

  Differentiate differentiate_;
  double temperature_;
};

}  // namespace finetune
