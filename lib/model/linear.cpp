#include "model/linear.h"

#include "base/error.h"
#include "model/dora.h"
#include "ops/matmul.h"
#include "ops/rows.h"

namespace finetune {
namespace {

// The view grown into the spare rows and columns that follow it.
Tensor grown(const Tensor& view, int64_t rows, int64_t columns) {
  ensure(view.size(1) + columns <= view.stride(0), "an operand has spare columns");
  return view.as_strided({view.size(0) + rows, view.size(1) + columns}, view.strides());
}

Tensor spare_columns(const Tensor& view, int64_t count) { return grown(view, 0, count).narrow(1, view.size(1), count); }

void multiply_frozen(const std::vector<FrozenMatrix>& matrices, const Tensor& x, const Tensor& y) {
  int64_t first = 0;
  for (const FrozenMatrix& matrix : matrices) {
    const int64_t outs = matrix.shape()[0];
    matrix.multiply(x, ops::narrow(y, 1, first, outs));
    first += outs;
  }
}

// y = x weight' + term + residual. The matmul leaves x's scales out, as bfloat16 has the range for that, and the kernel
// that adds the adapter applies them. The adapter's small term thus meets the residual only in float32.
void multiply_fp8(const ops::Operand& x, const Tensor& weight, double scale, const ops::LoraTerm& term,
                  const Tensor& residual, const Tensor& y) {
  if (term.lora.modules.empty() && ops::try_scaled_matmul(x, weight.t(), y, residual, scale)) return;
  ops::matmul(x.fp8, weight.t(), y, {}, scale);
  ops::add_lora(term, x.scales, residual, y);
}

}  // namespace

void Linear::lora_down(const Tensor& x, const Tensor& u) const {
  if (!adapted()) return;
  if (dropout.probability == 0) return ops::matmul(x, weights.a.t(), ops::narrow(u, 1, 0, weights.a.size(0)));
  if (gradients.lora_ranks() < u.size(1)) ops::clear(u);
  ops::dropped_down(x, weights.a, {gradients.modules, dropout}, u);
}

void Linear::forward(const ops::Operand& x, const Tensor& u, const Tensor& y, const Tensor& residual) const {
  // The adapter cannot ride in a matmul in FP8 or on frozen weights, and is added to its result.
  const auto term = [&] { return adapted() ? ops::LoraTerm{u, weights.b.t(), {gradients.modules}} : ops::LoraTerm{}; };
  if (weights.lora != nullptr) {
    multiply_frozen(*weights.frozen, x.values, y);
    for (const ops::LoraModule& module : weights.lora->modules) {
      const Tensor outs = ops::narrow(y, 1, module.first_out, module.out());
      ops::matmul(ops::narrow(u, 1, module.first_lora_rank, module.lora_rank()), module.b.t(), outs, outs,
                  module.scale);
    }
    if (residual.defined()) ops::add_lora({}, {}, residual, y);
  } else if (weights.frozen != nullptr) {
    multiply_frozen(*weights.frozen, x.values, y);
    if (adapted() || residual.defined()) ops::add_lora(term(), {}, residual, y);
  } else if (weights.transposed.defined()) {
    multiply_fp8(x, weights.weight, weights.scale, term(), residual, y);
  } else {
    const int64_t lora_ranks = adapted() ? u.size(1) : 0;
    if (adapted()) ops::copy(u, spare_columns(x.values, lora_ranks));
    ops::matmul(grown(x.values, 0, lora_ranks), grown(weights.weight, 0, lora_ranks).t(), y, residual);
  }
  if (weights.gains.defined()) dora::forward(*this, x.values, u, y);
  if (bias.defined()) ops::add(bias, y);
}

void Linear::input_gradient(const ops::Operand& dy, const Tensor& dx) const {
  const Tensor du = spare_columns(dy.values, adapted() ? weights.a.size(0) : 0);
  if (adapted()) ops::matmul(dy.values, weights.b, du);
  const ops::LoraTerm term = adapted() ? ops::LoraTerm{du, weights.a, {gradients.modules, dropout}} : ops::LoraTerm{};
  if (weights.transposed.defined()) {
    if (dx.defined()) multiply_fp8(dy, weights.transposed, weights.scale, term, {}, dx);
    return;
  }
  // du can ride in the base's matmul only if nothing is still to change or mask it.
  const bool separate = adapted() && (dropout.probability > 0 || weights.gains.defined());
  const int64_t riding = separate ? 0 : du.size(1);
  if (dx.defined()) ops::matmul(grown(dy.values, 0, riding), grown(weights.weight, riding, 0), dx);
  if (weights.gains.defined()) dora::input_gradient(*this, dy.values, du, dx);
  if (dx.defined() && separate) ops::add_lora(term, {}, {}, dx);
}

void Linear::adapter_gradient(const Tensor& x, const Tensor& u, const Tensor& dy) const {
  if (!adapted()) return;
  for (const ops::LoraModule& module : gradients.modules) {
    ops::matmul(dy.narrow(1, module.first_out, module.out()).t(),
                u.narrow(1, module.first_lora_rank, module.lora_rank()), module.b, module.b, module.scale);
  }
  if (weights.gains.defined()) dora::adapter_gradient(*this, x, u, dy);
  const Tensor du = spare_columns(dy, gradients.lora_ranks());
  if (dropout.probability == 0) return ops::matmul(du.t(), x, gradients.a, gradients.a);
  ops::add_dropped_a_gradient(du, x, {gradients.modules, dropout}, scratch, gradients.a);
}

}  // namespace finetune
