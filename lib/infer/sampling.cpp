#include "infer/sampling.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>

#include "base/error.h"
#include "ops/memory.h"

namespace finetune {
namespace {

using at::Tensor;

void penalise_repeats(const Tensor& logits, std::span<const Draw> draws, double penalty) {
  std::vector<int64_t> places;
  for (size_t row = 0; row < draws.size(); ++row) {
    for (const int32_t id : draws[row].seen) places.push_back((static_cast<int64_t>(row) * logits.size(1)) + id);
  }
  const Tensor index = ops::upload(places, logits.device());
  const Tensor before = logits.take(index);
  logits.view(-1).index_copy_(0, index, (before * penalty).where(before < 0, before / penalty));
}

Tensor sample(const Tensor& logits, std::span<const Draw> draws, const GenerationConfig& settings) {
  const auto [best, ids] = logits.topk(settings.top_k > 0 ? std::min(settings.top_k, logits.size(1)) : logits.size(1));
  const Tensor chances = (best - best.narrow(1, 0, 1)).div_(settings.temperature).softmax(1, at::kDouble);
  const Tensor up_to = chances.cumsum(1);
  // The likeliest tokens count until they hold top_p together, and the first always does.
  const Tensor last = (up_to < settings.top_p).sum(1, /*keepdim=*/true).clamp_max_(ids.size(1) - 1);
  std::vector<double> uniforms;
  for (const Draw& draw : draws) uniforms.push_back(draw.uniform);
  const Tensor drawn = up_to.gather(1, last) * at::tensor(uniforms).to(logits.device()).unsqueeze(1);
  return ids.gather(1, (up_to < drawn).sum(1, /*keepdim=*/true)).squeeze(1);
}

}  // namespace

std::vector<int32_t> choose_tokens(const Tensor& logits, std::span<const Draw> draws,
                                   const GenerationConfig& settings) {
  if (settings.repetition_penalty != 1) penalise_repeats(logits, draws, settings.repetition_penalty);
  const auto [largest, likeliest] = logits.max(1);
  const Tensor chosen = settings.do_sample && settings.temperature > 0 ? sample(logits, draws, settings) : likeliest;
  const Tensor ids = chosen.masked_fill(~largest.isfinite(), -1).to(at::kCPU, at::kInt);
  if (ids.min().item<int>() < 0) {
    throw DivergedError("the model's output is not finite. Try --set trainer.precision=bfloat16, or float32.");
  }
  return {ids.const_data_ptr<int32_t>(), ids.const_data_ptr<int32_t>() + ids.numel()};
}

}  // namespace finetune
