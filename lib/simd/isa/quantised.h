#pragma once

#include "kernels/eight_bit.h"
#include "simd/isa/matmul.h"

// Dequantising weights, and the matmul that reads 4-bit codes directly.
namespace finetune::simd::ISA {

using kernels::kBlockSize;

inline float block_scale(const kernels::BlockScales& scales, uint64_t block) {
  if (scales.absmax != nullptr) return scales.absmax[block];
  return (scales.levels[scales.quantised[block]] * scales.group_absmax[block / kernels::kScaleGroup]) + *scales.offset;
}

inline Codebook scaled(const kernels::Codebook& codebook, float scale) {
  Codebook result;
  for (int i = 0; i < 16 / kLanes; ++i) result.parts[i] = scale * load(codebook.values + (i * kLanes));
  return result;
}

// Decodes one byte for each lane, into the even-numbered weights and the odd-numbered weights.
inline Pair decode(const Codebook& book, const uint8_t* codes) {
  const Words bytes = widen(codes);
  return {look_up(book, bytes >> 4U), look_up(book, bytes)};
}

// Dequantises `count` weights, from the one at `index` in the flattened matrix.
[[gnu::always_inline]] inline void dequantise_run(const kernels::FourBitWeight& weight, float factor, int64_t index,
                                                  const Row& to, int64_t count) {
  const kernels::BlockScales scales = weight.scales;
  for (int64_t column = 0; column < count;) {
    const float scale = block_scale(scales, index / kBlockSize) * factor;
    const uint8_t* codes = weight.codes + (index / 2);
    const bool whole = index % kBlockSize == 0 && column + kBlockSize <= count;  // blocks ignore row ends
    if (whole) {
      const Codebook book = scaled(weight.codebook, scale);
      for (int i = 0; i < kBlockSize; i += 2 * kLanes) {
        const auto [even, odd] = decode(book, codes + (i / 2));
        const auto [first, second] = zip(even, odd);
        to.store(first, column + i);
        to.store(second, column + i + kLanes);
      }
    } else {
      to.store(splat(scale * weight.codebook.values[index % 2 == 0 ? *codes / 16 : *codes % 16]), column, 1);
    }
    column += whole ? kBlockSize : 1;
    index += whole ? kBlockSize : 1;
  }
}

// The same for 8-bit codes, of one row whose largest magnitude is `absmax`.
inline void dequantise_run(const int8_t* codes, float absmax, const Row& to, int64_t count) {
  const float scale = absmax / kernels::kLargestInt8;
  for_vectors(count, [&](int64_t i, int64_t n) {
    uint8_t bytes[kLanes] = {};
    std::memcpy(bytes, codes + i, n);
    to.store(scale * __builtin_convertvector(cast<Ints>(widen(bytes) << 24U) >> 24, Floats), i, n);
  });
}

inline void dequantise_four_bit(const kernels::FourBitWeight& weight, float factor, const Matrix& out) {
  for_rows(out.rows, out.columns, [&](int64_t row) {
    dequantise_run(weight, factor, row * out.columns, {out, row}, out.columns);
  });
}

inline void dequantise_eight_bit(const int8_t* codes, const float* scales, const Matrix& out) {
  for_rows(out.rows, out.columns, [&](int64_t row) {
    dequantise_run(codes + (row * out.columns), scales[row], {out, row}, out.columns);
  });
}

// The scales of `count` blocks. Double quantisation is undone here, outside the loop that multiplies.
inline const float* scales_of(const kernels::BlockScales& scales, int64_t first, int64_t count) {
  if (scales.absmax != nullptr) return scales.absmax + first;
  float* result = workspace(Workspace::OfTask, count);
  __builtin_prefetch(scales.quantised + first + (2 * count), 0, 2);
  const float offset = *scales.offset;
  for (int64_t i = 0; i < count;) {
    const int64_t group = (first + i) / kernels::kScaleGroup;
    const int64_t end = std::min(count, ((group + 1) * kernels::kScaleGroup) - first);
    const float absmax = scales.group_absmax[group];
    for (; i < end; ++i) result[i] = (scales.levels[scales.quantised[first + i]] * absmax) + offset;
  }
  return result;
}

// Computes `outputs` for `Tokens` tokens, which share the work of decoding. A token's result does not depend on the
// batch. Each sum is kept in four parts, since a multiply-add waits four cycles for the previous one.
template <int Tokens>
void multiply_codes(const float* inputs, int64_t width, const kernels::FourBitWeight& weight, const float* scales,
                    Range outputs, const Matrix& y, int64_t first_token) {
  constexpr int kChains = kLanes == 16 ? 2 : 1;  // of pairs; narrower instructions have too few registers for more
  const Codebook levels = scaled(weight.codebook, 1);
  const uint8_t* codes = weight.codes + (outputs.first * width / 2);
  inputs += first_token * width;
  Floats sums[Tokens][kLanes];
  for (int64_t row = 0; row < kLanes; ++row) {
    Pair partial[Tokens][kChains] = {};
    for (int64_t column = 0; column < width && row < outputs.count; column += kBlockSize, codes += kBlockSize / 2) {
      __builtin_prefetch(codes + kPrefetchDistance, 0, 3);
      Codebook book = levels;
      for (Floats& part : book.parts) part *= *scales;
      ++scales;
#pragma GCC unroll 4
      for (int i = 0; i < kBlockSize; i += 2 * kLanes) {
        const auto [even, odd] = decode(book, codes + (i / 2));
#pragma GCC unroll 4
        for (int token = 0; token < Tokens; ++token) {
          const float* input = inputs + (token * width) + column + i;
          Pair& sum = partial[token][i / (2 * kLanes) % kChains];
          sum = {multiply_add(even, load(input), sum.first), multiply_add(odd, load(input + kLanes), sum.second)};
        }
      }
    }
#pragma GCC unroll 4
    for (int token = 0; token < Tokens; ++token) {
      Floats total{};
      for (const Pair& sum : partial[token]) total += sum.first + sum.second;
      sums[token][row] = total;
    }
  }
  for (int token = 0; token < Tokens; ++token) {
    Row(y, first_token + token).store(sum_each(sums[token]), outputs.first, outputs.count);
  }
}

// Reorders an input into evens and odds, as `decode` orders the weights. log2(kLanes) zips undo one zip.
inline void order_like_codes(const Row& x, float* ordered, int64_t width) {
  for (int64_t i = 0; i < width; i += 2 * kLanes) {
    Pair pair{x.load(i), x.load(i + kLanes)};
    for (int round = 1; round < kLanes; round *= 2) pair = zip(pair.first, pair.second);
    store(pair.first, ordered + i);
    store(pair.second, ordered + i + kLanes);
  }
}

inline void four_bit_matmul(const Matrix& x, const kernels::FourBitWeight& weight, const Matrix& y) {
  float* inputs = workspace(Workspace::Shared, x.rows * x.columns);
  for (int64_t token = 0; token < x.rows; ++token)
    order_like_codes({x, token}, inputs + (token * x.columns), x.columns);
  for_output_vectors(y.columns, x.rows * x.columns, [&](Range outputs) {
    const int64_t blocks = x.columns / kBlockSize;  // in a row
    const float* scales = scales_of(weight.scales, outputs.first * blocks, outputs.count * blocks);
    int64_t token = 0;
    for (; token + 4 <= x.rows; token += 4) multiply_codes<4>(inputs, x.columns, weight, scales, outputs, y, token);
    for (; token + 2 <= x.rows; token += 2) multiply_codes<2>(inputs, x.columns, weight, scales, outputs, y, token);
    if (token < x.rows) multiply_codes<1>(inputs, x.columns, weight, scales, outputs, y, token);
  });
}

}  // namespace finetune::simd::ISA
