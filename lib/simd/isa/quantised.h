#pragma once

#include "kernels/eight_bit.h"
#include "simd/isa/panels.h"

// Dequantising 4-bit and 8-bit weights.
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

// Dequantises a block of a weight into a panel's order, in which each column is a row of the weight. The codes are
// transposed rather than their values, which are eight times as large. A lane then has eight codes of one row, and its
// own scale. Calls store_pair(term, column, that term's vector, the next term's), counted from the block's corner.
// `rows` are whole vectors, and `terms` whole words of codes.
template <typename StorePair>
[[gnu::always_inline]] inline void dequantise_transposed(const kernels::FourBitWeight& weight, int64_t width,
                                                         Range rows, Range terms, StorePair store_pair) {
  constexpr int64_t kTermsAtOnce = int64_t{8} * kLanes;
  const Codebook book = scaled(weight.codebook, 1);
  const kernels::BlockScales all_scales = weight.scales;
  for (int64_t first = 0; first < rows.count; first += kLanes) {
    for (int64_t term = 0; term < terms.count; term += kTermsAtOnce) {
      const int64_t index = ((rows.first + first) * width) + terms.first + term;
      const int64_t count = std::min(kTermsAtOnce, terms.count - term);
      Floats codes[kLanes];
      for (int row = 0; row < kLanes; ++row) {
        const uint8_t* from = weight.codes + ((index + (row * width)) / 2);
        codes[row] = load_bytes<Floats>(from, count / 2);
        __builtin_prefetch(from + (rows.count * width / 2), 0, 2);  // the next block's
      }
      transpose(codes);
      Floats scales{};
      for (int64_t word = 0; word < count / 8; ++word) {
        if (word == 0 || (term + (8 * word)) % kBlockSize == 0) {
          float by_row[kLanes];
          for (int row = 0; row < kLanes; ++row)
            by_row[row] =
                block_scale(all_scales, static_cast<uint64_t>(index + (row * width) + (8 * word)) / kBlockSize);
          scales = load(by_row);
        }
        const auto bytes = cast<Words>(codes[word]);
#pragma GCC unroll 4
        for (unsigned byte = 0; byte < 4; ++byte) {
          store_pair(term + (8 * word) + (2 * int64_t{byte}), first, scales * look_up(book, bytes >> ((8 * byte) + 4)),
                     scales * look_up(book, bytes >> (8 * byte)));
        }
      }
    }
  }
}

inline kernels::FourBitWeight weight_of(const kernels::FourBitProjection& projection, int module) {
  return {projection.modules[module].codes, projection.modules[module].scales, projection.codebook};
}

// Calls body(module, its rows, the first of those among `outs`) for each module that has some of a projection's `outs`.
template <typename Body>
[[gnu::always_inline]] inline void for_modules(const kernels::FourBitProjection& projection, Range outs, Body body) {
  int64_t start = 0;
  for (int module = 0; module < projection.count; start += projection.modules[module++].outs) {
    const int64_t first = std::max(outs.first, start);
    const int64_t end = std::min(outs.end(), start + projection.modules[module].outs);
    if (first < end) body(module, Range{first - start, end - first}, first - outs.first);
  }
}

}  // namespace finetune::simd::ISA
