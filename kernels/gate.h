#pragma once

#include "kernels/types.h"

namespace finetune::kernels {

enum class Gate { Identity, Sigmoid, Silu, GeluTanh };

// out = x * function(gates). `out` may be either input.
void gate(Gate function, const Matrix& x, const Matrix& gates, const Matrix& out, Stream stream);
// `dx` is optional. Either result may be `dy`.
void gate_backward(Gate function, const Matrix& dy, const Matrix& x, const Matrix& gates, const Matrix& dx,
                   const Matrix& d_gates, Stream stream);

}  // namespace finetune::kernels
