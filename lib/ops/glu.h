#pragma once

#include "kernels/glu.h"
#include "ops/operand.h"

namespace finetune::ops {

using kernels::Activation;

// out = activation(gate) * up, where a row of gate_up is [gate, up].
void glu(Activation activation, const Tensor& gate_up, const Operand& out);

// If `out` is defined, the forward result is recomputed into it. It may be `dy`.
void glu_backward(Activation activation, const Tensor& dy, const Tensor& gate_up, const Operand& d_gate_up,
                  const Tensor& out);

}  // namespace finetune::ops
