#include <numeric>

#include "ops/check_cases.h"
#include "ops/recurrence.h"
#include "ops/rowwise.h"

namespace finetune::ops {
namespace {

// One token; separate rows, of part of a chunk and of several; or a tree, whose nodes may be shorter than the taps.
class MadeUpOrder {
 public:
  explicit MadeUpOrder(const Inputs& in) : arena_(in.device, 1 << 20) {
    if (in.rows == 9) lengths_ = {131, 3, 64};
    if (in.rows == 10) lengths_ = {70, 5, 33, 2, 66, 1, 9};
    if (in.rows == 10) parents_ = {-1, -1, 0, 0, 0, 2, 2};
    if (in.rows == 2) lengths_ = {66};
    tokens = std::reduce(lengths_.begin(), lengths_.end());
  }

  TokenOrder for_training(int64_t taps) { return {{lengths_, parents_}, {}, taps, arena_}; }

  // Of 3 slots, one starts afresh, one goes on from its second token, and one from later.
  TokenOrder for_generation(int64_t taps) {
    return {{std::array<int64_t, 3>{5, 1, 2}},
            {std::array<int64_t, 3>{2, 0, 1}, std::array<int64_t, 8>{0, 1, 2, 3, 4, 1, 7, 8}},
            taps,
            arena_};
  }

  int64_t tokens = 0;

 private:
  Arena arena_;
  std::vector<int64_t> lengths_ = {1};
  std::vector<int64_t> parents_;
};

void gate_case(Inputs& in) {
  for (const Gate function : {Gate::Identity, Gate::Sigmoid, Gate::Silu, Gate::GeluTanh}) {
    const Tensor x = in.matrix();
    const Tensor gates = in.matrix();
    gate(function, x, gates, in.output());
    const Tensor dy = in.output();
    gate_backward(function, dy, x, gates, function == Gate::GeluTanh ? Tensor() : dy, in.output());
  }
}

void convolution_case(Inputs& in) {
  MadeUpOrder made_up(in);
  const int64_t channels = std::min<int64_t>(in.columns, 1040);
  for (const int64_t taps : {3, 4}) {
    const Tensor weights = in.floats({taps, channels});
    const Tensor bias = taps == 3 ? in.floats({channels}) : Tensor();
    const TokenOrder order = made_up.for_training(taps);
    const Convolution convolution{order, weights, bias, /*activates=*/taps == 4};
    const Tensor x = in.matrix(made_up.tokens, channels);
    const Tensor dy = in.matrix(made_up.tokens, channels);
    convolve(convolution, x, in.output(made_up.tokens, channels));
    convolve_backward(convolution, dy, x, in.output(made_up.tokens, channels));

    const Tensor history = in.matrix(count_history_rows(taps, 3), channels);
    const Tensor latest = in.matrix(8, channels);
    convolve({made_up.for_generation(taps), weights, bias, taps == 4, history}, latest, in.output(8, channels));
    in.checked(history.slice(0, 1));
  }
}

// Sizes that fill no tile, that fill one slice, and those of the published models. Decays are slow, so states matter.
void delta_rule_case(Inputs& in) {
  const int64_t key_size = in.rows == 2 ? 128 : std::min<int64_t>(in.columns, 72) / 2;
  const int64_t value_size = in.rows == 2 ? 128 : std::min<int64_t>(in.columns, 21);
  const int64_t key_heads = in.rows == 10 ? 2 : 1;
  const int64_t heads = in.rows == 9 ? 1 : 2 * key_heads;
  const Tensor a_log = in.floats({heads}) - 3;
  const Tensor dt_bias = in.floats({heads});
  const auto draw = [&](int64_t tokens) -> DeltaTokens {
    // Of about unit length. Only a power of two rounds alike on every device.
    const double factor = std::exp2(-std::round(std::log2(key_size) / 2));
    const auto unit = [&] { return in.matrix(tokens, key_heads * key_size).mul_(factor); };
    return {unit(), unit(), in.matrix(tokens, heads * value_size), in.matrix(tokens, heads), in.matrix(tokens, heads)};
  };
  MadeUpOrder made_up(in);
  Arena scratch(in.device, 8 << 20);
  const TokenOrder order = made_up.for_training(2);
  const DeltaRule rule{order, draw(made_up.tokens), a_log, dt_bias, key_heads};
  const DeltaMemory memory = DeltaMemory::take(scratch, made_up.tokens, heads, key_size, value_size, in.dtype);
  delta_rule(rule, memory, in.output(made_up.tokens, heads * value_size));
  const DeltaTokens gradients = draw(made_up.tokens);
  delta_rule_backward(rule, memory, in.matrix(made_up.tokens, heads * value_size), gradients, scratch);
  for (const Tensor& gradient : {gradients.q, gradients.k, gradients.v, gradients.b}) in.checked(gradient);
  if (made_up.tokens > 1) in.checked(gradients.a);  // which is zero without an earlier state

  const Tensor states = in.checked(in.floats({3, heads, key_size, value_size}));
  const DeltaTokens latest = draw(8);
  advance_delta_rule({made_up.for_generation(2), latest, a_log, dt_bias, key_heads}, states,
                     in.output(8, heads * value_size));
}

}  // namespace

std::vector<KernelCase> recurrence_cases() {
  return {{"gate", gate_case}, {"convolution", convolution_case}, {"delta rule", delta_rule_case}};
}

}  // namespace finetune::ops
