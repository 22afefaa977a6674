#pragma once

#include "kernels/grouped_matmul.h"
#include "ops/quantised.h"
#include "ops/routing.h"
#include "ops/rowwise.h"

// The experts' matmuls. kernels/grouped_matmul.h says what they compute.
namespace finetune::ops {

// Every expert's [out, in] matrix, as one part or as two with half of the rows each. The parts have one format, and
// lie evenly spaced in one allocation. Packed parts may differ within an expert, and then only the experts are even.
struct ExpertWeights {
  std::vector<HeldWeight> parts;
  int64_t experts = 0;
  int64_t out = 0;
  int64_t in = 0;

  int64_t parts_to_an_expert() const { return std::ssize(parts) / experts; }
  kernels::ExpertMatrices for_kernel() const;
};

// An input is [slots, width], or [tokens, width] to give a token's row to all its slots.
struct GroupedMatmul {
  Direction direction;
  Tensor x;
  const ExpertWeights* weights = nullptr;
  Tensor u;
  Tensor factor;  // float32 [E, out's columns, u's columns]; in the backward direction, the transpose's shape
  double scale = 1;
  Tensor bias;          // float32 [E, out's columns]
  Tensor bias_weights;  // float32, by slot
};

// `out` is [slots, columns].
void grouped_matmul(const ExpertSlots& sorted, const GroupedMatmul& matmul, const Tensor& out);

// For each expert, out[e] += scale * left' right over its slots. `out` is float32 [E, left's columns, right's]. One
// factor may have a row for each token.
void add_grouped_gradient(const ExpertSlots& sorted, const Tensor& left, const Tensor& right, double scale,
                          const Tensor& out);

}  // namespace finetune::ops
