#pragma once

#include <array>
#include <optional>

#include "simd/isa/rowwise.h"

namespace finetune::simd::ISA {

// Calls body(first channel, how many, the sums before the activation) for each vector of a token's channels.
template <typename Body>
void for_convolved(const kernels::Convolution& convolution, const Matrix& x, int64_t token, Body body) {
  using kernels::Convolution;
  std::array<std::optional<Row>, kernels::kMostTaps> rows;
  for (int tap = 0; tap < convolution.taps; ++tap) {
    const int64_t input = convolution.inputs[(token * convolution.taps) + tap];
    if (input == Convolution::kNoToken) continue;
    rows[tap] = input < 0 ? Row(convolution.history, Convolution::history_row(input)) : Row(x, input);
  }
  for_vectors(x.columns, [&](int64_t i, int64_t n) {
    Floats sums = convolution.bias != nullptr ? load(convolution.bias + i, n) : Floats{};
    for (int64_t tap = 0; const std::optional<Row>& row : rows) {
      if (row) sums = multiply_add(load(convolution.weights + (tap * x.columns) + i, n), row->load(i, n), sums);
      ++tap;
    }
    body(i, n, sums);
  });
}

inline void convolve(const kernels::Convolution& convolution, const Matrix& x, const Matrix& out) {
  for_rows(x.rows, x.columns, [&](int64_t token) {
    const Row result(out, token);
    for_convolved(convolution, x, token, [&](int64_t i, int64_t n, Floats sums) {
      result.store(convolution.activates ? sums * sigmoid(sums) : sums, i, n);
    });
  });
}

inline void convolve_backward(const kernels::Convolution& convolution, const Matrix& dy, const Matrix& x,
                              const Matrix& dx) {
  for_rows(convolution.activates ? x.rows : 0, x.columns, [&](int64_t token) {
    const Row gradient(dy, token);
    for_convolved(convolution, x, token, [&](int64_t i, int64_t n, Floats sums) {
      gradient.store(gradient.load(i, n) * activate(kernels::Activation::Silu, sums).second, i, n);
    });
  });
  for_rows(x.rows, x.columns, [&](int64_t token) {
    float* sums = workspace(Workspace::OfTask, x.columns);
    std::fill_n(sums, x.columns, 0);
    for (int64_t reader = convolution.offsets[token]; reader < convolution.offsets[token + 1]; ++reader) {
      const Row gradient(dy, convolution.readers[reader] / convolution.taps);
      const float* weights = convolution.weights + (convolution.readers[reader] % convolution.taps * x.columns);
      for_vectors(x.columns, [&](int64_t i, int64_t n) {
        store(multiply_add(load(weights + i, n), gradient.load(i, n), load(sums + i, n)), sums + i, n);
      });
    }
    copy_row({sums, DType::Float32}, {dx, token}, x.columns);
  });
}

}  // namespace finetune::simd::ISA
