#include "ops/glu.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "ops/dispatch.h"

namespace finetune::ops {
namespace {

Tensor gate_of(const Tensor& gate_up) { return gate_up.narrow(1, 0, gate_up.size(1) / 2); }
Tensor up_of(const Tensor& gate_up) { return gate_up.narrow(1, gate_up.size(1) / 2, gate_up.size(1) / 2); }

Tensor activate(Activation activation, const Tensor& gate) {
  return activation == Activation::Silu ? at::silu(gate) : at::gelu(gate, "tanh");
}

}  // namespace

void glu(Activation activation, const Tensor& gate_up, const Operand& out) {
  ensure_alike(gate_of(gate_up), {out.values});
  const auto kernel = [&](kernels::Stream stream) {
    kernels::glu(activation, matrix(gate_up), matrix(out.values), fp8_rows(out), stream);
  };
  const auto cpu = [&] { simd::cpu().glu(activation, matrix(gate_up), matrix(out.values)); };
  dispatch_rows("GLU", out, kernel, cpu, [&](RowRange rows) {
    const Tensor input = rows(gate_up).to(at::kFloat);
    rows(out.values).copy_(activate(activation, gate_of(input)).mul_(up_of(input)));
  });
}

void glu_backward(Activation activation, const Tensor& dy, const Tensor& gate_up, const Operand& d_gate_up,
                  const Tensor& out) {
  ensure_alike(gate_of(gate_up), {dy, out});
  ensure_alike(gate_up, {d_gate_up.values});
  const auto kernel = [&](kernels::Stream stream) {
    kernels::glu_backward(activation, matrix(dy), matrix(gate_up), matrix(d_gate_up.values), fp8_rows(d_gate_up),
                          matrix(out), stream);
  };
  const auto twin = [&](RowRange rows) {
    const Tensor input = rows(gate_up).to(at::kFloat);
    const Tensor gate = gate_of(input);
    const Tensor activated = activate(activation, gate);
    const Tensor d_activated = rows(dy) * up_of(input);
    gate_of(rows(d_gate_up.values))
        .copy_(activation == Activation::Silu ? at::silu_backward(d_activated, gate)
                                              : at::gelu_backward(d_activated, gate, "tanh"));
    up_of(rows(d_gate_up.values)).copy_(rows(dy) * activated);
    if (out.defined()) rows(out).copy_(activated.mul_(up_of(input)));
  };
  const auto cpu = [&] {
    simd::cpu().glu_backward(activation, matrix(dy), matrix(gate_up), matrix(d_gate_up.values), matrix(out));
  };
  dispatch_rows("GLU's gradient", d_gate_up, kernel, cpu, twin, out);
}

}  // namespace finetune::ops
