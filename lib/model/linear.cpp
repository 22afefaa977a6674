#include "model/linear.h"

#include "base/error.h"
#include "kernels/random.h"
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

Tensor ranks_of(const ops::LoraModule& module, const Tensor& tensor, int64_t dimension) {
  return tensor.narrow(dimension, module.first_rank, module.rank());
}

void multiply_frozen(const std::vector<FrozenMatrix>& matrices, const Tensor& x, const Tensor& y,
                     const Tensor& addend) {
  int64_t first = 0;
  for (const FrozenMatrix& matrix : matrices) {
    const int64_t outs = matrix.shape()[0];
    matrix.multiply(x, y.narrow(1, first, outs), addend.defined() ? addend.narrow(1, first, outs) : addend);
    first += outs;
  }
}

// Calls body(module, dropped x) for each module, as each has its own mask.
template <typename Body>
void for_dropped(const Linear& linear, const Tensor& x, Body body) {
  const ops::Arena::Scope scope(linear.scratch);
  const Tensor dropped = linear.scratch.take(x.sizes(), x.scalar_type());
  for (const ops::LoraModule& module : linear.gradients.modules) {
    ops::dropout(x, linear.dropout_of(module), dropped);
    body(module, dropped);
  }
}

}  // namespace

ops::Dropout Linear::dropout_of(const ops::LoraModule& module) const {
  return {dropout.token_keys, kernels::fold(dropout.seed, module.first_out), dropout.probability};
}

void Linear::thin_product(const Tensor& x, const Tensor& u) const {
  if (!adapted()) return;
  if (dropout.probability == 0) return ops::matmul(x, weights.a.t(), u);
  if (gradients.ranks() < u.size(1)) ops::clear(u);
  for_dropped(*this, x, [&](const ops::LoraModule& module, const Tensor& dropped) {
    ops::matmul(dropped, ranks_of(module, weights.a, 0).t(), ranks_of(module, u, 1));
  });
}

void Linear::forward(const ops::Operand& x, const Tensor& u, const Tensor& y, const Tensor& residual) const {
  // The adapter cannot ride in a product in FP8 or on frozen weights, which then adds to its result.
  const auto adapter_first = [&] {
    if (adapted()) ops::matmul(u, weights.b.t(), y, residual);
    return adapted() ? y : residual;
  };
  if (weights.frozen != nullptr) {
    multiply_frozen(*weights.frozen, x.values, y, adapter_first());
  } else if (weights.transposed.defined()) {
    ops::matmul_fp8(x, weights.weight, y, adapter_first(), weights.scale);
  } else {
    const int64_t ranks = adapted() ? u.size(1) : 0;
    if (adapted()) ops::copy(u, spare_columns(x.values, ranks));
    ops::matmul(grown(x.values, 0, ranks), grown(weights.weight, 0, ranks).t(), y, residual);
  }
  if (weights.gains.defined()) dora::forward(*this, x.values, u, y);
  if (bias.defined()) ops::add(bias, y);
}

void Linear::input_gradient(const ops::Operand& dy, const Tensor& dx) const {
  const Tensor du = spare_columns(dy.values, adapted() ? weights.a.size(0) : 0);
  if (adapted()) ops::matmul(dy.values, weights.b, du);

  // du can ride in the base's product only if nothing is still to change or mask it.
  const bool separate = dropout.probability > 0 || weights.gains.defined();
  const int64_t riding = separate ? 0 : du.size(1);
  if (dx.defined() && weights.transposed.defined()) {
    if (riding > 0) ops::matmul(du, weights.a, dx);
    ops::matmul_fp8(dy, weights.transposed, dx, riding > 0 ? dx : Tensor(), weights.scale);
  } else if (dx.defined()) {
    ops::matmul(grown(dy.values, 0, riding), grown(weights.weight, riding, 0), dx);
  }
  if (weights.gains.defined()) dora::input_gradient(*this, dy.values, du, dx);
  if (!dx.defined() || !separate) return;
  for (const ops::LoraModule& module : gradients.modules) {
    ops::add_dropped_product(ranks_of(module, du, 1), ranks_of(module, weights.a, 0), dropout_of(module), dx);
  }
}

void Linear::adapter_gradient(const Tensor& x, const Tensor& u, const Tensor& dy) const {
  if (!adapted()) return;
  for (const ops::LoraModule& module : gradients.modules) {
    ops::matmul(dy.narrow(1, module.first_out, module.out()).t(), ranks_of(module, u, 1), module.b, module.b,
                module.scale);
  }
  if (weights.gains.defined()) dora::adapter_gradient(*this, x, u, dy);
  const Tensor du = spare_columns(dy, gradients.ranks());
  if (dropout.probability == 0) return ops::matmul(du.t(), x, gradients.a, gradients.a);
  for_dropped(*this, x, [&](const ops::LoraModule& module, const Tensor& dropped) {
    ops::matmul(ranks_of(module, du, 1).t(), dropped, module.a, module.a);
  });
}

}  // namespace finetune
