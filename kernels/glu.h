#pragma once

#include "kernels/types.h"

namespace finetune::kernels {

enum class Activation { Silu, GeluTanh };

// out = activation(gate) * up, where a row of gate_up is [gate, up].
void glu(Activation activation, const Matrix& gate_up, const Matrix& out, const Fp8Rows& fp8, Stream stream);

// Also recomputes the forward result into the optional `out`, which may be `dy`.
void glu_backward(Activation activation, const Matrix& dy, const Matrix& gate_up, const Matrix& d_gate_up,
                  const Fp8Rows& fp8, const Matrix& out, Stream stream);

}  // namespace finetune::kernels
