#include "generate/sampling.h"

#include <ATen/TensorOperators.h>

namespace finetune {
namespace {

using at::Tensor;

void penalise_repeats(const Tensor& logits, const Tensor& seen, double penalty) {
  const Tensor before = logits.gather(1, seen);
  logits.scatter_(1, seen, (before * penalty).where(before < 0, before / penalty));
}

Tensor sample(const Tensor& logits, const Tensor& uniforms, const GenerationConfig& settings) {
  const auto [best, ids] = logits.topk(settings.top_k > 0 ? std::min(settings.top_k, logits.size(1)) : logits.size(1));
  const Tensor chances = (best - best.narrow(1, 0, 1)).div_(settings.temperature).softmax(1, at::kDouble);
  const Tensor up_to = chances.cumsum(1);
  // The likeliest tokens count until they hold top_p together, and the first always does.
  const Tensor last = (up_to < settings.top_p).sum(1, /*keepdim=*/true).clamp_max_(ids.size(1) - 1);
  const Tensor drawn = up_to.gather(1, last) * uniforms;
  return ids.gather(1, (up_to < drawn).sum(1, /*keepdim=*/true)).squeeze(1);
}

}  // namespace

Tensor choose_tokens(const Tensor& logits, const Draws& draws, const GenerationConfig& settings) {
  if (settings.repetition_penalty != 1) penalise_repeats(logits, draws.seen, settings.repetition_penalty);
  const auto [largest, likeliest] = logits.max(1);
  const bool samples = settings.do_sample && settings.temperature > 0;
  return (samples ? sample(logits, draws.uniforms, settings) : likeliest).masked_fill(~largest.isfinite(), -1);
}

}  // namespace finetune
