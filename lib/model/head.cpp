#include "model/head.h"

#include "ops/cross_entropy.h"
#include "ops/matmul.h"
#include "ops/rows.h"

namespace finetune {

// As many as make logits no larger than the MLP's temporaries, whose memory they reuse; but enough for a fast matmul.
int64_t VocabularyHead::chunk_tokens(const ModelSetup& setup) {
  const Architecture& model = setup.architecture;
  const int64_t tokens = setup.chunk_tokens * 3 * model.projections[kDown].in / model.vocabulary;
  return std::min(std::max<int64_t>(tokens / 128 * 128, 256), setup.chunk_tokens);
}

Tensor VocabularyHead::logits(const Tensor& hidden) const {
  return logits(hidden, scratch_.take(hidden.sizes(), setup_.dtype), 1);
}

Tensor VocabularyHead::logits(const Tensor& hidden, const Tensor& normed, double temperature) const {
  Tensor result = scratch_.take({hidden.size(0), base_.head.size(0)}, setup_.dtype);
  ops::rms_norm(hidden, base_.final_norm, normed);
  ops::matmul(normed, base_.head.t(), result, {}, 1 / temperature);
  return result;
}

// The temperature t applies after a soft cap c, and c tanh(x / c) / t is the cap c / t on x / t.
void VocabularyHead::sweep(const Tensor& hidden, const Labels& labels, double gradient_scale, const Tensor& losses,
                           const Tensor& correct) const {
  const Architecture& model = setup_.architecture;
  const ops::LossSettings settings{model.vocabulary, model.logit_cap / labels.temperature,
                                   gradient_scale / labels.temperature};
  ops::for_chunks(labels.ids.size(0), chunk_tokens(setup_), [&](ops::RowRange rows) {
    const ops::Arena::Scope scope(scratch_);
    const Tensor x = rows(hidden);
    const Tensor normed = scratch_.take(x.sizes(), setup_.dtype);
    const Tensor padded = logits(x, normed, labels.temperature);
    const Tensor real = padded.narrow(1, 0, model.vocabulary);
    const Tensor weights = rows(labels.weights);
    if (correct.defined()) {
      const Tensor likeliest = real.argmax(1).eq(rows(labels.ids));
      correct.add_((weights.defined() ? likeliest.mul(weights) : likeliest).sum());
    }
    ops::cross_entropy(padded, rows(labels.ids), settings, rows(losses));
    if (gradient_scale == 0) return;
    // The weights scale the narrow side of each matmul, not the logits.
    if (is_trained()) {
      ops::scale_rows(normed, weights);
      ops::matmul(real.t(), normed, gradient_, gradient_);
    }
    const Tensor& d_normed = normed;
    ops::matmul(padded, base_.head, d_normed);
    ops::scale_rows(d_normed, weights);
    ops::rms_norm_backward(d_normed, x, base_.final_norm, ops::Write::Replace, d_normed);
    ops::copy(d_normed, x);
  });
}

void VocabularyHead::loss(const Tensor& hidden, const Labels& labels, double gradient_scale,
                          const Scores& scores) const {
  const ops::Arena::Scope scope(scratch_);
  const Tensor losses = scratch_.take(labels.ids.sizes(), at::kFloat);
  sweep(hidden, labels, gradient_scale, losses, scores.correct);
  ops::scale_rows(losses.unsqueeze(1), labels.weights);
  if (!losses.is_meta()) scores.loss.add_(losses.sum(at::kDouble));
}

void ScalarHead::forward(const Tensor& hidden, const Tensor& values) const {
  ops::for_chunks(hidden.size(0), VocabularyHead::chunk_tokens(setup_), [&](ops::RowRange rows) {
    const ops::Arena::Scope scope(scratch_);
    const Tensor normed = scratch_.take(rows(hidden).sizes(), setup_.dtype);
    const Tensor terms = scratch_.take(normed.sizes(), at::kFloat);
    ops::rms_norm(rows(hidden), base_.final_norm, normed);
    ops::scale_columns(normed, weight_, terms);
    if (!terms.is_meta()) rows(values).copy_(terms.sum(1));
  });
}

// d_weight = d_values' normed, and d_normed = d_values weight.
void ScalarHead::backward(const Tensor& hidden, const Tensor& d_values) const {
  ops::for_chunks(hidden.size(0), VocabularyHead::chunk_tokens(setup_), [&](ops::RowRange rows) {
    const ops::Arena::Scope scope(scratch_);
    const Tensor x = rows(hidden);
    const Tensor normed = scratch_.take(x.sizes(), setup_.dtype);
    const Tensor terms = scratch_.take(x.sizes(), at::kFloat);
    ops::rms_norm(x, base_.final_norm, normed);
    ops::scale_columns(normed, rows(d_values).unsqueeze(1), terms);
    if (!terms.is_meta()) gradient_.add_(terms.sum(0));
    const Tensor& d_normed = normed;
    ops::scale_columns(rows(d_values).unsqueeze(1), weight_, terms);
    ops::copy(terms, d_normed);
    ops::rms_norm_backward(d_normed, x, base_.final_norm, ops::Write::Replace, d_normed);
    ops::copy(d_normed, x);
  });
}

}  // namespace finetune
