#include "generate/sampling.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/threshold.h>

#include <bit>
#include <cmath>
#include <span>

#include "kernels/random.h"

namespace finetune {
namespace {

using at::Tensor;

enum SamplingNumber : int64_t { kTemperature, kTopK, kTopP, kPenalty, kFirstWait };

int64_t side_of(int64_t vocabulary) { return static_cast<int64_t>(std::ceil(std::sqrt(vocabulary))); }

// How many of the likeliest tokens top-k and top-p choose from; 0 if the row keeps every token.
int64_t count_candidates(const Sampling& row, int64_t vocabulary) {
  if (row.temperature == 0 || (row.top_k == 0 && row.top_p >= 1)) return 0;
  return row.top_k > 0 ? std::min(row.top_k, vocabulary) : vocabulary;
}

void apply_mask(const int32_t* mask, std::span<float> logits) {
  for (size_t first = 0; first < logits.size(); first += 32) {
    const std::span part = logits.subspan(first, std::min<size_t>(32, logits.size() - first));
    auto banned = ~static_cast<uint32_t>(*mask++) & (~0U >> (32 - part.size()));
    if (banned == ~0U) std::ranges::fill(part, -INFINITY);
    for (; banned != 0 && banned != ~0U; banned &= banned - 1) part[std::countr_zero(banned)] = -INFINITY;
  }
}

// Gives each token whose bit is 0 a logit of minus infinity.
void apply_masks(const Tensor& logits, const Tensor& masks) {
  if (logits.is_cpu()) {  // a word at a time, since most words are all ones or all zeros
    const std::span all(logits.data_ptr<float>(), logits.numel());
    for (int64_t row = 0; row < logits.size(0); ++row)
      apply_mask(masks.data_ptr<int32_t>() + (row * masks.size(1)), all.subspan(row * logits.size(1), logits.size(1)));
    return;
  }
  const Tensor bits = masks.unsqueeze(2).bitwise_right_shift(at::arange(32, masks.options())).bitwise_and_(1);
  logits.masked_fill_(bits.flatten(1).narrow(1, 0, logits.size(1)) == 0, -INFINITY);
}

// On a CPU, exp is several times slower where it underflows, as it does for masked tokens and at low temperatures.
Tensor exponentiate(const Tensor& exponents) {
  constexpr double kLeast = -80;
  if (!exponents.is_cpu()) return exponents.exp_();
  return at::threshold_(exponents.clamp_min_(kLeast).exp_(), 2 * std::exp(kLeast), 0);
}

void penalise_repeats(const Tensor& logits, const Tensor& seen, const Tensor& penalties) {
  const Tensor before = logits.gather(1, seen);
  logits.scatter_(1, seen, (before * penalties).where(before < 0, before / penalties));
}

// Zeroes all but the fewest of the top_k likeliest tokens that hold top_p of those tokens' weight. Keeps at least one.
void keep_likeliest(const Tensor& weights, int64_t candidates, const Tensor& top_k, const Tensor& top_p) {
  const Tensor best = std::get<0>(weights.topk(candidates));
  const Tensor up_to = best.masked_fill(at::arange(candidates, top_k.options()) >= top_k, 0).cumsum(1, at::kDouble);
  const Tensor last = (up_to < up_to.narrow(1, candidates - 1, 1) * top_p).sum(1, /*keepdim=*/true);
  weights.masked_fill_((weights < best.gather(1, last)) & (top_k > 0), 0);
}

// Draws by an exponential race (the Gumbel-max trick): with exponentially distributed waits, a token has the largest
// weight / wait with a chance in proportion to its weight. Rounding changes the winner only in a near tie, whereas in a
// cumulative sum rounding would move every boundary. The vocabulary is laid out as a square, whose rows race first and
// then the winning row's tokens, so a draw needs only 2 * sqrt(vocabulary) random numbers.
Tensor race(const Tensor& weights, const Tensor& waits) {
  const int64_t side = waits.size(1) / 2;
  const Tensor square = at::constant_pad_nd(weights, {0, (side * side) - weights.size(1)}).view({-1, side, side});
  const Tensor block = (square.sum(2) / waits.narrow(1, 0, side)).argmax(1, /*keepdim=*/true);
  const Tensor within = square.gather(1, block.unsqueeze(2).expand({-1, 1, side})).squeeze(1);
  return (block * side) + (within / waits.narrow(1, side, side)).argmax(1, /*keepdim=*/true);
}

}  // namespace

Sampling Sampling::of(const GenerationConfig& settings) {
  return {settings.do_sample ? settings.temperature : 0, settings.top_k, settings.top_p, settings.repetition_penalty};
}

void SamplingSteps::add(const Sampling& row, int64_t vocabulary) {
  penalises |= row.repetition_penalty != 1;
  samples |= row.temperature > 0;
  log_probabilities |= row.log_probabilities;
  if (const int64_t own = count_candidates(row, vocabulary); own > candidates) {
    candidates = std::min(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(own))), vocabulary);
  }
}

int64_t count_sampling_numbers(int64_t vocabulary) { return kFirstWait + (2 * side_of(vocabulary)); }

void write_sampling_numbers(const Sampling& row, uint64_t seed, int64_t vocabulary, float* numbers) {
  numbers[kTemperature] = static_cast<float>(row.temperature);
  numbers[kTopK] = static_cast<float>(count_candidates(row, vocabulary));
  numbers[kTopP] = static_cast<float>(row.top_p);
  numbers[kPenalty] = static_cast<float>(row.repetition_penalty);
  for (int64_t i = kFirstWait, end = count_sampling_numbers(vocabulary); i < end; ++i) {
    numbers[i] =
        row.temperature > 0 ? static_cast<float>(-std::log(kernels::unit_uniform(kernels::hash_combine(seed, i)))) : 1;
  }
}

void choose_tokens(const Tensor& logits, const SamplingSteps& steps, const SamplingBuffers& buffers) {
  const auto setting = [&](SamplingNumber which) { return buffers.numbers.narrow(1, which, 1); };
  const auto give = [](const Tensor& values, const Tensor& all, int64_t first) {
    all.narrow(1, first, values.size(1)).copy_(values);
  };
  const Tensor log_probabilities = steps.log_probabilities ? logits.log_softmax(1) : Tensor();
  if (steps.masks) apply_masks(logits, buffers.masks);
  if (steps.penalises) penalise_repeats(logits, buffers.seen, setting(kPenalty));
  auto [largest, chosen] = logits.max(1, /*keepdim=*/true);
  if (steps.samples) {
    const Tensor weights = exponentiate(logits.sub_(largest).div_(setting(kTemperature).clamp_min(1e-30)));
    if (steps.candidates > 0) keep_likeliest(weights, steps.candidates, setting(kTopK), setting(kTopP));
    const Tensor drawn = race(weights, buffers.numbers.slice(1, kFirstWait)).clamp_max_(logits.size(1) - 1);
    chosen = drawn.where(setting(kTemperature) > 0, chosen);
  }
  if (steps.log_probabilities) {
    const auto [values, ids] = log_probabilities.topk(std::min(kMostAlternatives, logits.size(1)));
    give(log_probabilities.gather(1, chosen), buffers.log_probabilities, 0);
    give(values, buffers.log_probabilities, 1);
    give(ids, buffers.ids, 1);
  }
  give(chosen.masked_fill(~largest.isfinite(), -1), buffers.ids, 0);
}

}  // namespace finetune
