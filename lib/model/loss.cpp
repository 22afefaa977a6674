#include "model/loss.h"

#include "ops/rows.h"

namespace finetune {
namespace {

constexpr double kUnitScale = 64;  // keeps a label's unweighted gradient out of float16's denormals

}  // namespace

// The gradient of one label's log-probability by its own state does not depend on the loss. So one sweep of the head
// gives both, and each row is scaled once the host has worked out its weight. Only a trained lm_head, whose gradient
// sums over the labels, needs the weights first and a second sweep.
void HostLoss::score(const PassOutput& output) const {
  const auto& [pass, states, labels, training, vocabulary, scalar, scratch] = output;
  const ops::Arena::Scope scope(scratch);
  const Tensor numbers = scratch.take({3, states.size(0)}, at::kFloat);  // losses, scalars, and room for more losses
  ops::clear(numbers);
  const bool keeps_states = training && vocabulary && scalar;
  const Tensor for_scalar = keeps_states ? scratch.take(states.sizes(), states.scalar_type()) : states;
  const bool one_sweep = training && vocabulary && !vocabulary->is_trained();
  if (keeps_states) ops::copy(states, for_scalar);
  if (scalar) scalar->forward(states, numbers[1]);
  if (vocabulary) vocabulary->sweep(states, {labels.ids, {}, temperature_}, one_sweep ? kUnitScale : 0, numbers[0]);

  if (!numbers.is_meta()) replace_by_weights(pass, numbers);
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
void HostLoss::replace_by_weights(const Pass& pass, const Tensor& numbers) const {
  const Tensor host = numbers.cpu();
  const auto given = host.accessor<float, 2>();
  ValuesByExample values;
  for (size_t i = 0; i < pass.examples.size(); ++i) {
    LabelValues& own = values[pass.examples[i]];
    for (const int64_t label : pass.labels_of[i]) {
      own.log_probabilities.push_back(-given[0][label]);
      own.scalars.push_back(given[1][label]);
    }
  }
  const ValuesByExample derivatives = differentiate_(values);
  if (derivatives.empty()) return;

  auto weights = host.zero_().accessor<float, 2>();
  for (size_t i = 0; i < pass.examples.size(); ++i) {
    const LabelValues& own = derivatives.at(pass.examples[i]);
    for (size_t k = 0; k < pass.labels_of[i].size(); ++k) {
      weights[0][pass.labels_of[i][k]] -= own.log_probabilities.at(k) / static_cast<float>(kUnitScale);
      weights[1][pass.labels_of[i][k]] += own.scalars.at(k);
    }
  }
  if (!numbers.is_cpu()) numbers.copy_(host);
}

}  // namespace finetune
