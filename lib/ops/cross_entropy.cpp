#include "ops/cross_entropy.h"

#include <ATen/TensorOperators.h>

#include "base/error.h"
#include "kernels/cross_entropy.h"
#include "ops/dispatch.h"

namespace finetune::ops {

void cross_entropy(const Tensor& logits, const Tensor& labels, const LossSettings& settings, const Tensor& losses) {
  const int64_t vocabulary = settings.vocabulary;
  const double cap = settings.soft_cap;
  ensure(labels.numel() == logits.size(0) && losses.numel() == logits.size(0) && vocabulary <= logits.size(1),
         "each row of logits has a label and a loss");
  const auto loss = [&] {
    return kernels::CrossEntropy{pointer<int64_t>(labels), vocabulary, static_cast<float>(cap),
                                 static_cast<float>(settings.gradient_scale)};
  };
  const auto kernel = [&](kernels::Stream stream) {
    kernels::cross_entropy(matrix(logits), loss(), pointer<float>(losses), stream);
  };
  const auto cpu = [&] { simd::cpu().cross_entropy(matrix(logits), loss(), pointer<float>(losses)); };
  const auto twin = [&](RowRange rows) {
    const Tensor real = rows(logits).narrow(1, 0, vocabulary);
    const Tensor capped = cap > 0 ? (real.to(at::kFloat) / cap).tanh_().mul_(cap) : real.to(at::kFloat);
    const Tensor log_probabilities = capped.log_softmax(1);
    const Tensor label = rows(labels).unsqueeze(1);
    rows(losses).copy_(-log_probabilities.gather(1, label).squeeze(1));
    if (settings.gradient_scale == 0) return;

    const Tensor gradient =
        log_probabilities.exp_().scatter_add_(1, label, label.new_full(label.sizes(), -1, at::kFloat));
    if (cap > 0) gradient.mul_(1 - (capped / cap).square_());
    real.copy_(gradient.mul_(settings.gradient_scale));
    rows(logits).slice(1, vocabulary).zero_();
  };
  dispatch_rows("cross-entropy", logits, kernel, cpu, twin, losses);
}

}  // namespace finetune::ops
