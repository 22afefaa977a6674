#include "ops/dispatch.h"
#include "ops/recurrence.h"

namespace finetune::ops {
namespace {

// Float32: those tokens' values before the activation.
Tensor convolution_sums(const Convolution& convolution, const Tensor& x, RowRange rows) {
  constexpr int64_t kNoToken = kernels::Convolution::kNoToken;
  const Tensor sums = at::zeros({rows.count, x.size(1)}, convolution.weights.options());
  for (int64_t tap = 0; tap < convolution.weights.size(0); ++tap) {
    const Tensor inputs = rows(convolution.order.inputs).select(1, tap);
    Tensor values = x.index_select(0, inputs.clamp_min(0));
    if (convolution.history.defined())
      values = values.where(inputs.ge(0).unsqueeze(1),
                            convolution.history.index_select(0, (kNoToken - 1 - inputs).clamp_min(0)));
    sums.addcmul_(values.masked_fill(inputs.eq(kNoToken).unsqueeze(1), 0).to(at::kFloat), convolution.weights[tap]);
  }
  return convolution.bias.defined() ? sums + convolution.bias : sums;
}

}  // namespace

kernels::Convolution Convolution::for_kernel() const {
  return {static_cast<int>(weights.size(0)),
          raw(weights),
          raw(bias),
          activates,
          raw(order.inputs),
          raw(history),
          raw(order.offsets),
          raw(order.readers)};
}

void convolve(const Convolution& convolution, const Tensor& x, const Tensor& out) {
  ensure_alike(x, {out});
  ensure(convolution.weights.size(0) == convolution.order.inputs.size(1),
         "a model's convolutions have equally many taps");
  dispatch_rows("the convolution", out, bind_kernel(kernels::convolve, convolution, x, out),
                bind_kernel(simd::cpu().convolve, convolution, x, out), [&](RowRange rows) {
                  const Tensor sums = convolution_sums(convolution, x, rows);
                  rows(out).copy_(convolution.activates ? sums * sums.sigmoid() : sums);
                });
  if (convolution.history.defined()) scatter_rows(x, convolution.order.history_rows, convolution.history);
}

void convolve_backward(const Convolution& convolution, const Tensor& dy, const Tensor& x, const Tensor& dx) {
  ensure_alike(x, {dy, dx});
  const auto reference = [&] {
    const at::DeviceType device = x.device().type();
    for_chunks(convolution.activates ? x.size(0) : 0, reference_block_rows(device, x.size(1)), [&](RowRange rows) {
      const Tensor sums = convolution_sums(convolution, x, rows);
      const Tensor sigmoid = sums.sigmoid();
      rows(dy).copy_(rows(dy) * sigmoid * (1 + (sums * (1 - sigmoid))));
    });
    // Any token may add to any earlier token, so these blocks are of channels.
    for_chunks(x.size(1), reference_block_rows(device, x.size(0)), [&](RowRange channels) {
      const Tensor sums =
          at::zeros({x.size(0) + 1, channels.count}, convolution.weights.options());  // row 0 is for no token
      for (int64_t tap = 0; tap < convolution.weights.size(0); ++tap)
        sums.index_add_(0, convolution.order.inputs.select(1, tap) + 1,
                        channels.columns(dy) * channels(convolution.weights[tap]));
      channels.columns(dx).copy_(sums.slice(0, 1));
    });
  };
  dispatch("the convolution's gradient", {dx, dy}, bind_kernel(kernels::convolve_backward, convolution, dy, x, dx),
           bind_kernel(simd::cpu().convolve_backward, convolution, dy, x, dx), reference);
}

}  // namespace finetune::ops
