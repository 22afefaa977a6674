#pragma once

#include "kernels/lora_matmuls.h"
#include "ops/tensors.h"

namespace finetune::ops {

// One module's float32 adapter, and its place in a matmul that joins up to three modules.
struct LoraModule {
  Tensor a;  // [rank, in]; for experts, with E before that
  Tensor b;  // [out, rank]; likewise
  double scale = 1;
  int64_t first_lora_rank = 0;
  int64_t first_out = 0;
  Tensor magnitudes;  // DoRA only: [out]

  int64_t lora_rank() const { return a.size(-2); }
  RowRange ranks() const { return {first_lora_rank, lora_rank()}; }
  int64_t out() const { return b.size(-2); }
  kernels::LoraModule for_kernel() const;
};

// Fills a: [ranks, in] with the modules' A, stacked, and b: [outs, ranks] with scale * B, block-diagonal. Pads with 0.
void place_lora(std::span<const LoraModule> modules, const Tensor& a, const Tensor& b);

// A mask is a function of the seed, the token's key and the channel, and is never stored.
struct Dropout {
  Tensor token_keys;  // int64 [tokens]
  uint64_t seed = 0;
  double probability = 0;

  // As in PEFT, the modules of a projection have independent masks.
  Dropout of(const LoraModule& module) const;
  kernels::DropoutMask for_kernel() const;
};

// out = x * mask
void dropout(const Tensor& x, const Dropout& dropout, const Tensor& out);

// The modules of one projection, with its dropout.
struct DroppedModules {
  std::span<const LoraModule> modules;
  Dropout dropout;

  kernels::MaskedModules for_kernel() const;
};

// For each module's ranks: u = (x * its mask) a'. x: [tokens, in]; a: [ranks, in]; u: [tokens, ranks].
void dropped_down(const Tensor& x, const Tensor& a, const DroppedModules& lora, const Tensor& u);

// For each module's ranks: da += du' (x * its mask), for a float32 `da`.
void add_dropped_a_gradient(const Tensor& du, const Tensor& x, const DroppedModules& lora, Arena& scratch,
                            const Tensor& da);

// LoRA's addition to a matmul's result: the sum over the modules of (left right) * mask, each over its own ranks. The
// product is u b' in the forward pass, and du a in the backward pass. A default-constructed term is zero.
struct LoraTerm {
  Tensor left;   // [tokens, ranks]
  Tensor right;  // [ranks, columns], which may be a transposed view
  DroppedModules lora;
};

// y = y * row_scales + term + residual, rounded once. The scales and the residual may be undefined.
void add_lora(const LoraTerm& term, const Tensor& row_scales, const Tensor& residual, const Tensor& y);

// A matmul's result, whose true value is values * row_scales + term. The next op applies the scales and the term.
struct Unfinished {
  Unfinished() = default;
  Unfinished(Tensor values, Tensor row_scales = {}, LoraTerm term = {})
      : values(std::move(values)), row_scales(std::move(row_scales)), term(std::move(term)) {}

  bool is_finished() const { return !row_scales.defined() && term.lora.modules.empty(); }

  Tensor values;
  Tensor row_scales;  // may be undefined
  LoraTerm term;
};

// Applies the scales, the term and the optional residual to result.values, in place.
void finish(const Unfinished& result, const Tensor& residual = {});

// LoRA's low-rank product with a matmul's input x: u = (x * mask) a' in the forward pass, and du = x b in the backward
// pass. A default-constructed product is skipped.
struct LoraProduct {
  Tensor right;  // [x's columns, ranks], maybe a transposed view. In decoding, a view of the float32 A
  DroppedModules lora;
  Tensor result;  // [tokens, ranks or more]
};

void multiply(const Tensor& x, const LoraProduct& product);

// The float32 gradients of a projection's adapter, with the thin matrices that they are made from. A
// default-constructed gradient is skipped.
struct AGradient {
  Tensor du;            // [tokens, ranks]
  DroppedModules lora;  // the modules' `a` are the rows of `sum`
  Tensor sum;           // [ranks, in]
  Arena* scratch = nullptr;
};
struct BGradient {
  Tensor u;                             // [tokens, ranks or more]
  std::span<const LoraModule> modules;  // whose `b` hold the gradients
};

// dA += du' (x * mask)
void add_gradient(const Tensor& x, const AGradient& gradient);
// dB += scale dy' u
void add_gradient(const Tensor& dy, const BGradient& gradient);

}  // namespace finetune::ops
