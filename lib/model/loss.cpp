#include "model/loss.h"

#include "ops/matmul.h"
#include "ops/rowwise.h"
#include "ops/tensors.h"

namespace finetune {

namespace {

constexpr double kUnitScale = 64;  // keeps a label's unweighted gradient out of float16's denormals

}  // namespace

// The logits reuse the memory of the MLP's temporaries, and so are no larger; but a chunk is enough for a fast matmul.
int64_t VocabularyHead::chunk_tokens(const ModelSetup& setup) {
  const Architecture& model = setup.architecture;
  const ExpertsSpec experts = model.experts();
  const int64_t width = experts.count > 0 ? experts.chosen * experts.width : model.intermediate;
  const int64_t tokens = setup.chunk_tokens * 3 * width / model.vocabulary;
  return std::min(std::max<int64_t>(tokens / 128 * 128, 256), setup.chunk_tokens);
}

Tensor VocabularyHead::logits(const Tensor& hidden) const { return forward(hidden, {0, hidden.size(0)}, 1).logits; }

// logits = normed W' + (dropout(normed) A') (s B)', and then their scale.
VocabularyHead::Chunk VocabularyHead::forward(const Tensor& hidden, ops::RowRange rows, double temperature) const {
  const auto take = [&](int64_t columns) { return scratch_.take({rows.count, columns}, setup_.dtype); };
  const double scale = setup_.architecture.logit_scale / temperature;
  Chunk chunk{take(hidden.size(1)), take(base_.head.size(0)), adapter_.dropout};
  ops::rms_norm(rows(hidden), base_.final_norm, chunk.normed);
  ops::matmul(chunk.normed, base_.head.t(), chunk.logits, {}, scale);
  if (!adapter_.a.defined()) return chunk;

  chunk.dropout.token_keys = rows(adapter_.dropout.token_keys);
  chunk.dropped = chunk.dropout.probability > 0 ? take(hidden.size(1)) : chunk.normed;
  chunk.lora_down = take(adapter_.a.size(0));
  if (chunk.dropout.probability > 0) ops::dropout(chunk.normed, chunk.dropout, chunk.dropped);
  ops::matmul(chunk.dropped, adapter_.a.t(), chunk.lora_down);
  ops::matmul(chunk.lora_down, adapter_.b.t(), chunk.logits, chunk.logits, scale);
  return chunk;
}

// The chunk's logits have become their gradient, and `hidden` becomes its own gradient. The labels' weights scale the
// narrow side of each matmul, not the logits.
void VocabularyHead::backward(const Chunk& chunk, const Tensor& weights, const Tensor& hidden) const {
  const auto& [normed, d_logits, dropout, dropped, lora_down] = chunk;
  const Tensor real = d_logits.narrow(1, 0, setup_.architecture.vocabulary);
  Tensor d_down;
  if (const auto& lora = adapter_.lora_gradient) {
    d_down = scratch_.take(lora_down.sizes(), setup_.dtype);
    ops::matmul(d_logits, adapter_.b, d_down);
    for (const Tensor& narrow : {lora_down, d_down}) ops::scale_rows(narrow, weights);
    ops::matmul(real.t(), lora_down.narrow(1, 0, lora->lora_rank()), lora->b, lora->b, lora->scale);
    ops::matmul(d_down.narrow(1, 0, lora->lora_rank()).t(), dropped, lora->a, lora->a);
  }
  if (is_trained()) ops::scale_rows(normed, weights);
  if (adapter_.gradient.defined()) ops::matmul(real.t(), normed, adapter_.gradient, adapter_.gradient);
  if (const Tensor& gradient = adapter_.row_gradient; gradient.defined()) {
    const Tensor of_rows = scratch_.take({real.size(0), adapter_.row_ids.size(0)}, setup_.dtype);
    ops::gather_columns(d_logits, adapter_.row_ids, of_rows);
    ops::matmul(of_rows.narrow(1, 0, gradient.size(0)).t(), normed, gradient, gradient);
  }

  const Tensor& d_normed = normed;
  ops::matmul(d_logits, base_.head, d_normed);
  ops::scale_rows(d_normed, weights);
  if (d_down.defined() && dropout.probability == 0) {
    ops::matmul(d_down, adapter_.a, d_normed, d_normed);
  } else if (d_down.defined()) {
    ops::matmul(d_down, adapter_.a, dropped);
    ops::dropout(dropped, dropout, dropped);
    ops::add(dropped, d_normed);
  }
  ops::rms_norm_backward(d_normed, hidden, base_.final_norm, ops::Write::Replace, d_normed);
  ops::copy(d_normed, hidden);
}

// The temperature t applies after a soft cap c, and c tanh(x / c) / t is the cap c / t on x / t.
void VocabularyHead::sweep(const Tensor& hidden, const Labels& labels, double gradient_scale, const Tensor& losses,
                           const Tensor& correct) const {
  const Architecture& model = setup_.architecture;
  const ops::LossSettings settings{model.vocabulary, model.logit_cap / labels.temperature,
                                   gradient_scale * model.logit_scale / labels.temperature};
  ops::for_chunks(labels.ids.size(0), chunk_tokens(setup_), [&](ops::RowRange rows) {
    const ops::Arena::Scope scope(scratch_);
    const Chunk chunk = forward(hidden, rows, labels.temperature);
    const Tensor weights = rows(labels.weights);
    if (correct.defined()) {
      const Tensor likeliest = chunk.logits.narrow(1, 0, model.vocabulary).argmax(1).eq(rows(labels.ids));
      correct.add_((weights.defined() ? likeliest.mul(weights) : likeliest).sum());
    }
    ops::cross_entropy(chunk.logits, rows(labels.ids), settings, rows(losses));
    if (gradient_scale != 0) backward(chunk, weights, rows(hidden));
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

// The gradient of one label's log-probability by its own state does not depend on the loss. So one sweep of the head
// gives both, and each row is scaled once the host has worked out its weight. Only a trained lm_head, whose gradient
// sums over the labels, needs the weights first and a second sweep.
void HostLoss::score(const LossInput& output) const {
  const auto& [micro_batch, states, labels, training, vocabulary, scalar, scratch] = output;
  const ops::Arena::Scope scope(scratch);
  const Tensor numbers = scratch.take({3, states.size(0)}, at::kFloat);  // losses, scalars, and room for more losses
  ops::clear(numbers);
  const bool keeps_states = training && vocabulary && scalar;
  const Tensor for_scalar = keeps_states ? scratch.take(states.sizes(), states.scalar_type()) : states;
  const bool one_sweep = training && vocabulary && !vocabulary->is_trained();
  if (keeps_states) ops::copy(states, for_scalar);
  if (scalar) scalar->forward(states, numbers[1]);
  if (vocabulary) vocabulary->sweep(states, {labels.ids, {}, temperature_}, one_sweep ? kUnitScale : 0, numbers[0]);

  if (!numbers.is_meta()) replace_by_weights(micro_batch, numbers);
  if (!training) return;
  if (one_sweep) {
    ops::scale_rows(states, numbers[0]);
  } else if (vocabulary) {
    vocabulary->sweep(states, {labels.ids, numbers[0], temperature_}, kUnitScale, numbers[2]);
  }
  if (scalar) scalar->backward(for_scalar, numbers[1]);
  if (keeps_states) ops::add(for_scalar, states);
}

// A label that several examples share gets the sum of their derivatives.
void HostLoss::replace_by_weights(const MicroBatch& micro_batch, const Tensor& numbers) const {
  const Tensor host = numbers.cpu();
  const auto given = host.accessor<float, 2>();
  ValuesByExample values;
  for (size_t i = 0; i < micro_batch.examples.size(); ++i) {
    LabelValues& own = values[micro_batch.examples[i]];
    for (const int64_t label : micro_batch.labels_of[i]) {
      own.log_probabilities.push_back(-given[0][label]);
      own.scalars.push_back(given[1][label]);
    }
  }
  const ValuesByExample derivatives = differentiate_(values);
  if (derivatives.empty()) return;

  auto weights = host.zero_().accessor<float, 2>();
  for (size_t i = 0; i < micro_batch.examples.size(); ++i) {
    const LabelValues& own = derivatives.at(micro_batch.examples[i]);
    for (size_t k = 0; k < micro_batch.labels_of[i].size(); ++k) {
      weights[0][micro_batch.labels_of[i][k]] -= own.log_probabilities.at(k) / static_cast<float>(kUnitScale);
      weights[1][micro_batch.labels_of[i][k]] += own.scalars.at(k);
    }
  }
  if (!numbers.is_cpu()) numbers.copy_(host);
}

}  // namespace finetune
