#pragma once

#include "model/linear.h"

// What DoRA adds to a LoRA matmul. With z = dropout(x) W' + u b', it adds gains * z to y, where a row's gain is its
// learned magnitude over its norm in W + b a, less 1. The norms count as constants, and z is recomputed, not kept.
namespace finetune::dora {

void forward(const Linear& linear, const Tensor& x, const Tensor& u, const Tensor& y);
// Adds to du, and to dx unless it is undefined.
void input_gradient(const Linear& linear, const Tensor& dy, const Tensor& du, const Tensor& dx);
// To the magnitudes and B. A's comes through du.
void adapter_gradient(const Linear& linear, const Tensor& x, const Tensor& u, const Tensor& dy);

}  // namespace finetune::dora
