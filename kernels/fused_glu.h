#pragma once

#include "kernels/glu.h"
#include "kernels/random.h"

// The gated activation, fused with all of LoRA's work on the MLP's widest matrices. Matrices have a 16-bit type, and
// aligned rows whose lengths are multiples of 8. A LoRA factor spans fewer than 2^32 elements.
namespace finetune::kernels::fused {

constexpr int kMostGluRanks = 32;

// One of gate, up and down. Each matrix is optional, and the work that needs an absent one is left out.
struct GluModule {
  int first_lora_rank;  // in `factor` and `thin`. The rank and its place are multiples of 4
  int lora_rank;
  Matrix factor;    // as place_lora lays it out. For gate and up, their rows of b: [inner, ranks]. For down, a
  Matrix thin;      // [tokens, ranks]: u for gate and up, and du for down
  float* gradient;  // for gate and up, B's: [inner, lora_rank]. For down, A's: [lora_rank, inner]
  float scale;      // of the gradient
};

struct Glu {
  enum Module { kGate, kUp, kDown, kModules };

  Activation activation;
  Matrix gate_up;  // [tokens, 2 inner]
  GluModule modules[kModules];
  DropoutMask mask;         // over down's input
  const float* row_scales;  // optional: of the preceding matmul's result
  Matrix product;           // [tokens, ranks]. Ranks outside every module become zero
  float* partials;          // scratch space for count_glu_partials values
};

int64_t count_glu_partials(int64_t tokens, int64_t inner, int64_t lora_rank, bool backward);

// gate_up = gate_up * row_scales + u b', in place; out = activation(gate) * up; product = (out * mask) a'.
void glu(const Glu& glu, const Matrix& out, Stream stream);

// Takes dy * row_scales + (du a) * mask back to d_gate_up, and computes product = d_gate_up b. Adds d_gate_up' u to B's
// gradients, and du' (activation(gate) * up * mask) to A's.
void glu_backward(const Glu& glu, const Matrix& dy, const Matrix& d_gate_up, Stream stream);

}  // namespace finetune::kernels::fused
