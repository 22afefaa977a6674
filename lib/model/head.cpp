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
  return logits(hidden, scratch_.take(hidden.sizes(), setup_.dtype));
}

Tensor VocabularyHead::logits(const Tensor& hidden, const Tensor& normed) const {
  Tensor result = scratch_.take({hidden.size(0), base_.head.size(0)}, setup_.dtype);
  ops::rms_norm(hidden, base_.final_norm, normed);
  ops::matmul(normed, base_.head.t(), result);
  return result;
}

void VocabularyHead::loss(const Tensor& hidden, const Labels& labels, double gradient_scale,
                          const Scores& scores) const {
  const Architecture& model = setup_.architecture;
  const ops::Arena::Scope scope(scratch_);
  const Tensor losses = scratch_.take(labels.ids.sizes(), at::kFloat);
  ops::for_chunks(labels.ids.size(0), chunk_tokens(setup_), [&](ops::RowRange rows) {
    const ops::Arena::Scope chunk_scope(scratch_);
    const Tensor x = rows(hidden);
    const Tensor normed = scratch_.take(x.sizes(), setup_.dtype);
    const Tensor padded = logits(x, normed);
    const Tensor real = padded.narrow(1, 0, model.vocabulary);
    const Tensor counts = rows(labels.counts);
    if (scores.correct.defined()) {
      const Tensor correct = real.argmax(1).eq(rows(labels.ids));
      scores.correct.add_((counts.defined() ? correct.mul(counts) : correct).sum());
    }
    ops::cross_entropy(padded, rows(labels.ids), {model.vocabulary, model.logit_cap, gradient_scale}, rows(losses));
    ops::scale_rows(rows(losses).unsqueeze(1), counts);
    if (gradient_scale == 0) return;
    // The counts weigh the narrow side of each matmul, not the logits.
    if (gradient_.defined()) {
      ops::scale_rows(normed, counts);
      ops::matmul(real.t(), normed, gradient_, gradient_);
    }
    const Tensor& d_normed = normed;
    ops::matmul(padded, base_.head, d_normed);
    ops::scale_rows(d_normed, counts);
    ops::rms_norm_backward(d_normed, x, base_.final_norm, ops::Write::Replace, d_normed);
    ops::copy(d_normed, x);
  });
  if (!losses.is_meta()) scores.loss.add_(losses.sum(at::kDouble));
}

}  // namespace finetune
