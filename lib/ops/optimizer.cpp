#include "ops/optimizer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include <cmath>

#include "ops/dispatch.h"

namespace finetune::ops {
namespace {

constexpr int64_t kTwinBlock = 16 << 10;  // one thread's, so that ranks with unequal cores sum in one order

void adam_twin(const OptimizerBuffers& buffers, const AdamStep& step, const Tensor& norm_out) {
  const int64_t count = buffers.parameters.numel();
  double squares = 0;
  for_chunks(count, kTwinBlock, [&](RowRange part) {
    squares += (part(buffers.gradients) * step.unscale).square_().sum().item<double>();
  });
  const auto norm = static_cast<float>(std::sqrt(squares));
  norm_out.fill_(norm);

  const float factor = step.unscale * std::min(step.max_norm / (norm + 1e-6F), 1.0F);
  for_chunks(std::isfinite(norm) ? count : 0, kTwinBlock, [&](RowRange part) {
    const Tensor parameter = part(buffers.parameters);
    const Tensor gradient =
        part(buffers.gradients).mul_(factor).clamp_(-step.max_value, step.max_value).add_(parameter, step.l2);
    const Tensor first = part(buffers.first_moments).mul_(step.beta1).add_(gradient, 1 - step.beta1);
    const Tensor second = part(buffers.second_moments).mul_(step.beta2).addcmul_(gradient, gradient, 1 - step.beta2);
    parameter.mul_(step.shrink)
        .addcdiv_(first, second.sqrt().div_(step.second_correction).add_(step.eps), -step.step_size);
  });
  buffers.gradients.zero_();
}

}  // namespace

void adam(const OptimizerBuffers& buffers, const AdamStep& step, const Tensor& norm) {
  ensure_alike(buffers.parameters, {buffers.gradients, buffers.first_moments, buffers.second_moments});
  const auto kernel = [&](kernels::Stream stream) {
    const Tensor partials = at::empty({kernels::kNormPartials}, norm.options());
    kernels::adam(
        {pointer<float>(buffers.parameters), pointer<float>(buffers.gradients), pointer<float>(buffers.first_moments),
         pointer<float>(buffers.second_moments), buffers.parameters.numel()},
        step, pointer<float>(partials), pointer<float>(norm), stream);
  };
  dispatch(norm, kernel, [&] { adam_twin(buffers, step, norm); });
}

}  // namespace finetune::ops
