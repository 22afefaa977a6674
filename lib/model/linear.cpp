#include "model/linear.h"

#include <algorithm>

#include "base/error.h"
#include "ops/fused.h"
#include "ops/matmul.h"
#include "ops/tensors.h"

namespace finetune {
namespace {

// The view grown into the spare rows and columns that follow it.
Tensor grown(const Tensor& view, int64_t rows, int64_t columns) {
  ensure(view.size(1) + columns <= view.stride(0), "an operand has spare columns");
  return view.as_strided({view.size(0) + rows, view.size(1) + columns}, view.strides());
}

Tensor spare_columns(const Tensor& view, int64_t count) { return grown(view, 0, count).narrow(1, view.size(1), count); }

using FourBitModules = c10::SmallVector<ops::FourBitModule, kernels::LoraModules::kMost>;

FourBitModules four_bit_modules(const FrozenMatrices& matrices, std::span<const ops::LoraModule> adapted) {
  FourBitModules modules;
  for (int64_t first = 0; const auto& matrix : matrices) {
    const auto lora = std::ranges::find(adapted, first, &ops::LoraModule::first_out);
    modules.push_back({matrix->four_bit(), matrix->shape()[0], lora != adapted.end() ? &*lora : nullptr});
    first += matrix->shape()[0];
  }
  return modules;
}

// y = x weight + addend, where `weight` is a view of weights.weight: perhaps grown, or transposed.
void multiply_wide(const MatmulWeights& weights, const Tensor& x, const Tensor& weight, const Tensor& y,
                   const Tensor& addend = {}) {
  if (weights.codes == nullptr) return ops::matmul(x, weight, y, addend);
  ops::matmul_with_codes(x, weight, four_bit_modules(*weights.codes, {}), y, addend);
}

void multiply_frozen(const MatmulWeights& weights, const Tensor& x, const Tensor& u, const Tensor& y) {
  for (int64_t first = 0; const auto& matrix : *weights.frozen) {
    matrix->multiply(x, ops::narrow(y, 1, first, matrix->shape()[0]));
    first += matrix->shape()[0];
  }
  if (weights.lora == nullptr) return;
  for (const ops::LoraModule& module : weights.lora->modules) {
    const Tensor outs = ops::narrow(y, 1, module.first_out, module.out());
    ops::matmul(ops::narrow(u, 1, module.first_lora_rank, module.lora_rank()), module.b.t(), outs, outs, module.scale);
  }
}

// A result, and the residual that is still to be added: undefined if the matmul has added it.
struct Started {
  ops::Unfinished result;
  Tensor residual;
};

// The matmul leaves x's scales out, as bfloat16 has the range for the unscaled result, and the kernel that adds the
// adapter applies the scales. The adapter's small term thus meets the residual only in float32.
Started multiply_fp8(const ops::Operand& x, const Tensor& weight, double scale, const ops::LoraTerm& term,
                     const Tensor& residual, const Tensor& y) {
  if (term.lora.modules.empty() && ops::try_scaled_matmul(x, weight.t(), y, residual, scale)) return {y};
  ops::matmul(x.fp8, weight.t(), y, {}, scale);
  return {{y, x.scales, term}, residual};
}

// A matmul in FP8, or on weights that are not dequantised, cannot include the adapter, which is added to its result.
Started multiply(const Linear& linear, const ops::Operand& x, const Tensor& u, const Tensor& y,
                 const Tensor& residual) {
  const MatmulWeights& weights = linear.weights;
  const bool placed = weights.b.defined();
  const auto term = [&] {
    return placed ? ops::LoraTerm{u, weights.b.t(), {linear.gradients.modules}} : ops::LoraTerm{};
  };
  if (weights.one_kernel) {
    ops::four_bit_projection(x.values, four_bit_modules(*weights.frozen, weights.lora->modules), u, residual, y);
    return {y};
  }
  if (weights.frozen != nullptr) {
    multiply_frozen(weights, x.values, u, y);
    return {{y, {}, term()}, residual};
  }
  if (weights.transposed.defined()) return multiply_fp8(x, weights.weight, weights.scale, term(), residual, y);
  if (placed && x.values.stride(0) == x.values.size(1)) {
    multiply_wide(weights, x.values, weights.weight.t(), y);
    return {{y, {}, term()}, residual};
  }
  const int64_t lora_ranks = placed ? u.size(1) : 0;
  if (placed) ops::copy(u, spare_columns(x.values, lora_ranks));
  multiply_wide(weights, grown(x.values, 0, lora_ranks), grown(weights.weight, 0, lora_ranks).t(), y, residual);
  return {y};
}

// DoRA adds gains * z to y, where z = dropout(x) W' + u b', and a row's gain is its learned magnitude over its norm in
// W + b a, less 1. The norms count as constants, and z is recomputed, not kept.
// A DoraPart is one module's share of a projection, with scratch space that lasts as long as the part.
class DoraPart {
 public:
  DoraPart(const Linear& linear, const ops::LoraModule& module)
      : linear_(linear), module_(module), scope_(linear.scratch), rows_{module.first_out, module.out()} {}

  Tensor outs(const Tensor& by_token) const { return by_token.narrow(1, rows_.first, rows_.count); }
  Tensor lora_ranks(const Tensor& matrix) const {
    return matrix.narrow(1, module_.first_lora_rank, module_.lora_rank());
  }
  Tensor weight() const { return rows_(linear_.weights.weight); }
  Tensor b() const { return lora_ranks(rows_(linear_.weights.b)); }
  Tensor norms() const { return rows_(linear_.weights.norms); }
  Tensor take(int64_t tokens, int64_t columns) const {
    return linear_.scratch.take({tokens, columns}, weight().scalar_type());
  }

  Tensor dropped(const Tensor& x) const {
    if (linear_.dropout.probability == 0) return x;
    Tensor out = take(x.size(0), x.size(1));
    ops::dropout(x, linear_.dropout.of(module_), out);
    return out;
  }

  Tensor z(const Tensor& x, const Tensor& u) const {
    Tensor out = take(x.size(0), rows_.count);
    ops::matmul(dropped(x), weight().t(), out);
    ops::matmul(lora_ranks(u), b().t(), out, out);
    return out;
  }

  Tensor gained(const Tensor& values) const {
    Tensor out = take(values.size(0), rows_.count);
    ops::scale_columns(values, rows_(linear_.weights.gains), out);
    return out;
  }

 private:
  const Linear& linear_;
  const ops::LoraModule& module_;
  ops::Arena::Scope scope_;
  ops::RowRange rows_;
};

void add_dora(const Linear& linear, const Tensor& x, const Tensor& u, const Tensor& y) {
  for (const ops::LoraModule& module : linear.gradients.modules) {
    const DoraPart part(linear, module);
    ops::add(part.gained(part.z(x, u)), part.outs(y));
  }
}

// Adds to du, and to dx unless dx is undefined.
void add_dora_input_gradient(const Linear& linear, const Tensor& dy, const Tensor& du, const Tensor& dx) {
  for (const ops::LoraModule& module : linear.gradients.modules) {
    const DoraPart part(linear, module);
    const Tensor dz = part.gained(part.outs(dy));
    ops::matmul(dz, part.b(), part.lora_ranks(du), part.lora_ranks(du));
    if (!dx.defined()) continue;
    const Tensor d_dropped = part.take(dx.size(0), dx.size(1));
    ops::matmul(dz, part.weight(), d_dropped);
    ops::add(part.dropped(d_dropped), dx);
  }
}

// Adds to the gradients of the magnitudes and B. A's gradient comes through du.
void add_dora_adapter_gradient(const Linear& linear, const Tensor& x, const Tensor& u, const Tensor& dy) {
  for (const ops::LoraModule& module : linear.gradients.modules) {
    const DoraPart part(linear, module);
    ops::add_column_dots(part.z(x, u), part.outs(dy), part.norms(), module.magnitudes);
    ops::matmul(part.gained(part.outs(dy)).t(), part.lora_ranks(u), module.b, module.b, module.scale);
  }
}

}  // namespace

ops::LoraProduct Linear::lora_down(const Tensor& u) const {
  if (!adapted()) return {};
  return {weights.a.t(), {gradients.modules, dropout}, u};
}

ops::LoraProduct Linear::lora_down_gradient(const Tensor& dy) const {
  if (!adapted()) return {};
  return {weights.b, {gradients.modules}, spare_columns(dy, weights.a.size(0))};
}

void Linear::forward(const ops::Operand& x, const Tensor& u, const Tensor& y, const Tensor& residual) const {
  const Started started = multiply(*this, x, u, y, residual);
  ops::fused::finish(started.result, started.residual);
  if (has_dora()) add_dora(*this, x.values, u, y);
  if (bias.defined()) ops::add(bias, y);
}

ops::Unfinished Linear::start_forward(const ops::Operand& x, const Tensor& u, const Tensor& y) const {
  if (!has_dora() && !bias.defined()) return multiply(*this, x, u, y, {}).result;
  forward(x, u, y);
  return y;
}

ops::Unfinished Linear::input_gradient(const ops::Operand& dy, const Tensor& dx) const {
  const Tensor du = spare_columns(dy.values, adapted() ? weights.a.size(0) : 0);
  const ops::LoraTerm term = adapted() ? ops::LoraTerm{du, weights.a, {gradients.modules, dropout}} : ops::LoraTerm{};
  if (weights.transposed.defined()) {
    return dx.defined() ? multiply_fp8(dy, weights.transposed, weights.scale, term, {}, dx).result : dx;
  }
  // The base's matmul can include du only if nothing is still to change or mask du.
  const bool separate = adapted() && (dropout.probability > 0 || has_dora());
  const int64_t included = separate ? 0 : du.size(1);
  if (dx.defined()) multiply_wide(weights, grown(dy.values, 0, included), grown(weights.weight, included, 0), dx);
  if (has_dora()) add_dora_input_gradient(*this, dy.values, du, dx);
  return dx.defined() && separate ? ops::Unfinished{dx, {}, term} : dx;
}

void Linear::adapter_gradient(const Tensor& x, const Tensor& u, const Tensor& dy, Done done) const {
  if (done != Done::B) ops::add_gradient(dy, b_gradient(u));
  if (has_dora()) add_dora_adapter_gradient(*this, x, u, dy);
  if (done != Done::A) ops::add_gradient(x, a_gradient(dy));
}

ops::AGradient Linear::a_gradient(const Tensor& dy) const {
  if (!adapted()) return {};
  return {spare_columns(dy, gradients.lora_ranks()), {gradients.modules, dropout}, gradients.a, &scratch};
}

ops::BGradient Linear::b_gradient(const Tensor& u) const {
  return adapted() ? ops::BGradient{u, gradients.modules} : ops::BGradient{};
}

}  // namespace finetune
