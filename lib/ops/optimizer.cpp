#include "ops/optimizer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include <cmath>

#include "ops/dispatch.h"

namespace finetune::ops {
namespace {

constexpr int64_t kCpuBlock = 16 << 10;  // one thread's, so that ranks with unequal cores sum in one order

Tensor advance(const OptimizerStep& step, const Tensor& gradient, const Tensor& first, const Tensor& second) {
  const Tensor mixed = step.rule == kernels::Rule::Lion ? (first * step.mix).add_(gradient, 1 - step.mix) : Tensor();
  first.mul_(step.keep).add_(gradient, step.admit);
  if (step.rule == kernels::Rule::Sgd) return step.nesterov ? gradient.add(first, step.keep) : first;
  if (step.rule == kernels::Rule::Lion) return mixed.sign_();
  second.mul_(step.beta2).addcmul_(gradient, gradient, 1 - step.beta2);
  return first / second.sqrt().div_(step.second_correction).add_(step.eps);
}

void twin(const OptimizerBuffers& buffers, const OptimizerStep& step, const Tensor& norm_out) {
  const int64_t count = buffers.parameters.numel();
  const int64_t block = norm_out.is_cuda() ? twin_block_rows(at::kCUDA, 1) : kCpuBlock;
  double squares = 0;
  for_chunks(count, block, [&](RowRange part) {
    squares += (part(buffers.gradients) * step.unscale).square_().sum().item<double>();
  });
  const auto norm = static_cast<float>(std::sqrt(squares));
  norm_out.fill_(norm);

  const float factor = step.unscale * std::min(step.max_norm / (norm + 1e-6F), 1.0F);
  const auto apply = [&](RowRange part, float boost) {
    const Tensor parameter = part(buffers.parameters);
    part(buffers.previous).copy_(parameter);
    const Tensor gradient =
        part(buffers.gradients).mul_(factor).clamp_(-step.max_value, step.max_value).add_(parameter, step.l2);
    const Tensor direction = advance(step, gradient, part(buffers.first_moments), part(buffers.second_moments));
    parameter.mul_(1 - (boost * step.fade)).sub_(direction, boost * step.step_size);
  };
  if (std::isfinite(norm)) {
    for_chunks(step.first_boosted, block, [&](RowRange part) { apply(part, 1); });
    for_chunks(count - step.first_boosted, block, [&](RowRange part) {
      apply({step.first_boosted + part.first, part.count}, step.boost);
    });
  }
  buffers.gradients.zero_();
}

}  // namespace

void optimize(const OptimizerBuffers& buffers, const OptimizerStep& step, const Tensor& norm) {
  ensure_alike(buffers.parameters,
               {buffers.gradients, buffers.first_moments, buffers.second_moments, buffers.previous});
  const auto raw = [&] {
    return kernels::OptimizerBuffers{pointer<float>(buffers.parameters),    pointer<float>(buffers.gradients),
                                     pointer<float>(buffers.first_moments), pointer<float>(buffers.second_moments),
                                     pointer<float>(buffers.previous),      buffers.parameters.numel()};
  };
  const auto kernel = [&](kernels::Stream stream) {
    const Tensor partials = at::empty({kernels::kNormPartials}, norm.options());
    kernels::optimize(raw(), step, pointer<float>(partials), pointer<float>(norm), stream);
  };
  const auto cpu = [&] { simd::cpu().optimize(raw(), step, pointer<float>(norm)); };
  dispatch(
      "the optimizer's step",
      {norm, buffers.parameters, buffers.gradients, buffers.first_moments, buffers.second_moments, buffers.previous},
      kernel, cpu, [&] { twin(buffers, step, norm); });
}

}  // namespace finetune::ops
