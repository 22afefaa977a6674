#pragma once

#include "adapter/layout.h"
#include "weights/base_weights.h"

namespace finetune {

// What an adapter has in the head. An absent part is undefined, and so are the float32 gradients without training.
struct HeadAdapter {
  Tensor gradient;      // of the whole matrix
  Tensor row_ids;       // of the tokens whose rows are trained, repeated up to a multiple of 8
  Tensor row_gradient;  // [those tokens, hidden]
  Tensor a;             // LoRA's, in the compute type: [R, hidden], for a padded rank R
  Tensor b;             // with the scale in it: [padded vocabulary, R]
  std::optional<ops::LoraModule> lora_gradient;
  ops::Dropout dropout;  // with a key for each label

  bool is_trained() const { return gradient.defined() || row_gradient.defined() || lora_gradient; }
};

// An adapter's part in the embedding and the head: whole matrices, some tokens' rows, or LoRA on lm_head. Matrices and
// rows are copied into the base's own, so that a forward pass need not know of them.
class AdaptedEmbeddings {
 public:
  // `gradients` is undefined without training.
  AdaptedEmbeddings(const ModelSetup& setup, const AdapterLayout& layout, const BaseWeights& base, Tensor parameters,
                    Tensor gradients, ops::Arena& arena);

  const HeadAdapter& head() const { return head_; }
  // Copies the trained values into the base, after the parameters change.
  void refresh() const;
  // `d_embedded` is [tokens, hidden]: the gradient of `scale` times those ids' rows.
  void add_gradient(const Tensor& d_embedded, const Tensor& ids, double scale, ops::Arena& scratch) const;

 private:
  const AdapterLayout& layout_;
  const BaseWeights& base_;
  Tensor parameters_;
  Tensor gradients_;
  Tensor row_ids_;       // of the embedding's trained rows
  Tensor row_of_token_;  // [vocabulary]: each token's index in row_ids_, or one past the last
  HeadAdapter head_;
};

}  // namespace finetune
