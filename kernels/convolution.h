#pragma once

#include "kernels/types.h"

// A short causal convolution of each channel, over tokens that form a tree of shared prefixes.
namespace finetune::kernels {

constexpr int kMostTaps = 4;

struct Convolution {
  static constexpr int64_t kNoToken = -1;  // before a row's start. Lower numbers are rows of `history`

  int taps;
  const float* weights;  // [taps, channels]: the last tap meets the token itself
  const float* bias;     // optional
  bool activates;        // SiLU follows
  // [tokens, taps]: the token that each tap meets.
  const int64_t* inputs;
  Matrix history;  // in generation: the inputs of earlier micro-batches
  // For the backward pass: the places in `inputs` that name token t are readers[offsets[t]] up to the next offset.
  const int64_t* offsets;
  const int64_t* readers;

  static constexpr int64_t history_row(int64_t input) { return kNoToken - 1 - input; }  // and the reverse
};

void convolve(const Convolution& convolution, const Matrix& x, const Matrix& out, Stream stream);
// Overwrites `dy`.
void convolve_backward(const Convolution& convolution, const Matrix& dy, const Matrix& x, const Matrix& dx,
                       Stream stream);

}  // namespace finetune::kernels
