#include "model/dora.h"

#include "ops/matmul.h"
#include "ops/rows.h"

namespace finetune::dora {
namespace {

// One module's share of a matmul, and scratch space for the time that this lives.
class Part {
 public:
  Part(const Linear& linear, const ops::LoraModule& module)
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

}  // namespace

void forward(const Linear& linear, const Tensor& x, const Tensor& u, const Tensor& y) {
  for (const ops::LoraModule& module : linear.gradients.modules) {
    const Part part(linear, module);
    ops::add(part.gained(part.z(x, u)), part.outs(y));
  }
}

void input_gradient(const Linear& linear, const Tensor& dy, const Tensor& du, const Tensor& dx) {
  for (const ops::LoraModule& module : linear.gradients.modules) {
    const Part part(linear, module);
    const Tensor dz = part.gained(part.outs(dy));
    ops::matmul(dz, part.b(), part.lora_ranks(du), part.lora_ranks(du));
    if (!dx.defined()) continue;
    const Tensor d_dropped = part.take(dx.size(0), dx.size(1));
    ops::matmul(dz, part.weight(), d_dropped);
    ops::add(part.dropped(d_dropped), dx);
  }
}

void adapter_gradient(const Linear& linear, const Tensor& x, const Tensor& u, const Tensor& dy) {
  for (const ops::LoraModule& module : linear.gradients.modules) {
    const Part part(linear, module);
    ops::add_column_dots(part.z(x, u), part.outs(dy), part.norms(), module.magnitudes);
    ops::matmul(part.gained(part.outs(dy)).t(), part.lora_ranks(u), module.b, module.b, module.scale);
  }
}

}  // namespace finetune::dora
