#pragma once

#include "simd/isa/dots.h"
#include "simd/isa/quantised.h"

// Decoding's matmul: dot products with 4-bit codes, which are looked up in float32. Nothing is rounded to fewer bits.
namespace finetune::simd::ISA {

constexpr int kBlockVectors = kBlockSize / kLanes;

// Gives a block's weights in whichever order is fastest. Inputs are put into that order once, by order_like_codes.
//   source(i)                     the element of the block that comes i-th
//   decode(codes, scale, body)    calls body(i, the i-th vector of weights)
//   kScales                       whether `decode` applies the scale
#if defined(__AVX2__) && !defined(__AVX512F__)

// AVX2 permutes only eight floats, and slowly on AMD's processors. So a byte shuffle looks up one byte of 32 floats at
// once, and the four bytes are then interleaved.
class BlockDecoder {
 public:
  static constexpr bool kScales = false;
  static constexpr int source(int i) { return (i / 32) + (i / 8 % 4 * 8) + (i / 4 % 2 * 32) + (i % 4 * 2); }

  explicit BlockDecoder(const kernels::Codebook& codebook) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(codebook.values);
    for (int byte = 0; byte < 4; ++byte) {
      uint8_t plane[16];
      for (int code = 0; code < 16; ++code) plane[code] = bytes[(4 * code) + byte];
      planes_[byte] = _mm256_broadcastsi128_si256(load_bytes<__m128i>(plane));
    }
  }

  template <typename Body>
  [[gnu::always_inline]] void decode(const uint8_t* codes, Floats /*scale*/, Body body) const {
    const auto pairs = load_bytes<Words>(codes);
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const auto nibbles = cast<__m256i>((half == 0 ? pairs >> 4U : pairs) & 0x0F0F0F0FU);
      const auto plane = [&](int byte) { return _mm256_shuffle_epi8(planes_[byte], nibbles); };
      const __m256i low[] = {_mm256_unpacklo_epi8(plane(0), plane(1)), _mm256_unpackhi_epi8(plane(0), plane(1))};
      const __m256i high[] = {_mm256_unpacklo_epi8(plane(2), plane(3)), _mm256_unpackhi_epi8(plane(2), plane(3))};
#pragma GCC unroll 2
      for (int i = 0; i < 2; ++i) {
        body((4 * half) + (2 * i), cast<Floats>(_mm256_unpacklo_epi16(low[i], high[i])));
        body((4 * half) + (2 * i) + 1, cast<Floats>(_mm256_unpackhi_epi16(low[i], high[i])));
      }
    }
  }

 private:
  __m256i planes_[4];
};

#else

class BlockDecoder {
 public:
  static constexpr bool kScales = true;
  static constexpr int source(int i) { return (i / (2 * kLanes) * 2 * kLanes) + (i % kLanes * 2) + (i / kLanes % 2); }

  explicit BlockDecoder(const kernels::Codebook& codebook) : levels_(scaled(codebook, 1)) {}

  template <typename Body>
  [[gnu::always_inline]] void decode(const uint8_t* codes, Floats scale, Body body) const {
    Codebook book = levels_;
    for (Floats& part : book.parts) part *= scale;
#pragma GCC unroll 2
    for (int i = 0; i < kBlockVectors; i += 2) {
      const auto [even, odd] = ISA::decode(book, codes + (i * kLanes / 2));
      body(i, even);
      body(i + 1, odd);
    }
  }

 private:
  Codebook levels_;
};

#endif

inline void order_like_codes(const Row& x, float* ordered, int64_t width) {
  for (int64_t first = 0; first < width; first += kBlockSize) {
    float block[kBlockSize];
    for (int i = 0; i < kBlockSize; i += kLanes) store(x.load(first + i), block + i);
#pragma GCC unroll 64
    for (int i = 0; i < kBlockSize; ++i) ordered[first + i] = block[BlockDecoder::source(i)];
  }
}

// Starts fetching all but the codes of some rows. Each array is too short for the hardware's prefetcher to learn.
inline void prefetch_beside_codes(const kernels::FourBitProjection::Module& module, Range rows, int64_t width) {
  const kernels::BlockScales& scales = module.scales;
  const Range blocks{rows.first * width / kBlockSize, rows.count * width / kBlockSize};
  prefetch(module.lora.b + (rows.first * module.lora.lora_rank), rows.count * module.lora.lora_rank);
  if (scales.absmax != nullptr) return prefetch(scales.absmax + blocks.first, blocks.count);
  prefetch(scales.quantised + blocks.first, blocks.count);
  prefetch(scales.group_absmax + (blocks.first / kernels::kScaleGroup), 1 + (blocks.count / kernels::kScaleGroup));
}

// The scales of `count` blocks. Double quantisation is undone here, outside the loop that multiplies.
inline const float* scales_of(const kernels::BlockScales& scales, int64_t first, int64_t count) {
  if (scales.absmax != nullptr) return scales.absmax + first;
  const uint8_t* quantised = scales.quantised + first;
  float* result = workspace(Workspace::OfTask, count);
  const float* levels = scales.levels;
  const float offset = *scales.offset;
#pragma GCC unroll 8
  for (int64_t i = 0; i < count; ++i) std::memcpy(result + i, levels + quantised[i], 4);
  for (int64_t i = 0; i < count;) {
    const int64_t group = (first + i) / kernels::kScaleGroup;
    const int64_t end = std::min(count, ((group + 1) * kernels::kScaleGroup) - first);
    for (const float absmax = scales.group_absmax[group]; i < end; ++i) result[i] = (result[i] * absmax) + offset;
  }
  return result;
}

// Up to kLanes rows of a weight and of its adapter's B.
struct CodeRows {
  CodeRows(const kernels::FourBitProjection::Module& module, Range rows, int64_t width)
      : count(rows.count),
        blocks(width / kBlockSize),
        codes(module.codes + (rows.first * width / 2)),
        scales(scales_of(module.scales, rows.first * blocks, count * blocks)),
        lora_rank(module.lora.lora_rank),
        b(module.lora.b + (rows.first * lora_rank)) {
    prefetch_beside_codes(module, {rows.first + (2 * kLanes), kLanes}, width);
  }

  // Fetches together what the first rows of a task would wait for in turn.
  static void prefetch_start(const kernels::FourBitProjection::Module& module, int64_t first_row, int64_t width) {
    if (module.scales.absmax == nullptr) {
      prefetch(module.scales.offset, 1);
      prefetch(module.scales.levels, kernels::kScaleLevels);
    }
    prefetch_beside_codes(module, {first_row, 2 * kLanes}, width);
    prefetch(module.codes + (first_row * width / 2), kPrefetchDistance);
  }

  int64_t count;
  int64_t blocks;  // in a row
  const uint8_t* codes;
  const float* scales;
  int64_t lora_rank;
  const float* b;
};

// sums[token] += weights * that token's `count` inputs. Each token's inputs are `stride` after the last one's.
template <int Tokens>
void add_products(Floats weights, const float* inputs, int64_t count, int64_t stride, Floats (&sums)[Tokens]) {
#pragma GCC unroll 4
  for (int token = 0; token < Tokens; ++token)
    sums[token] = multiply_add(weights, load(inputs + (token * stride), count), sums[token]);
}

// The same for a block of codes.
template <int Tokens>
void add_block(const BlockDecoder& decoder, const uint8_t* codes, Floats scale, const float* x, int64_t stride,
               Floats (&sums)[Tokens]) {
  Floats unscaled[Tokens] = {};
  decoder.decode(codes, scale, [&](int vector, Floats weights) {
    add_products(weights, x + (vector * kLanes), kLanes, stride, BlockDecoder::kScales ? sums : unscaled);
  });
#pragma GCC unroll 4
  for (int token = 0; token < Tokens && !BlockDecoder::kScales; ++token)
    sums[token] = multiply_add(unscaled[token], scale, sums[token]);
}

// Lane i of results[token] becomes row i's dot products with x, in the codes' order, and with u. Tokens share the work
// of looking up, and rows share the loads of x. Together they keep enough multiply-adds in flight, each of which takes
// four cycles. A token's result does not depend on the batch.
template <int Tokens>
[[gnu::flatten]] void multiply_codes(const BlockDecoder decoder, const CodeRows rows, const float* x, const float* u,
                                     int64_t stride, Floats* results) {
  constexpr int kRows = (kLanes == 16 ? 2 : 1) * (Tokens == 1 ? 2 : 1);
  Floats sums[Tokens][kLanes];
  for (int64_t first = 0; first < kLanes; first += kRows) {
    const auto row = [&](int i) { return std::min(first + i, rows.count - 1); };  // the last fills the other lanes
    Floats own[kRows][Tokens] = {};
    for_vectors(rows.lora_rank, [&](int64_t rank, int64_t n) {
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i)
        add_products(load(rows.b + (row(i) * rows.lora_rank) + rank, n), u + rank, n, stride, own[i]);
    });
    const uint8_t* ahead = rows.codes + (first * rows.blocks * kBlockSize / 2) + kPrefetchDistance;
    for (int64_t index = 0; index < rows.blocks; ++index) {
      for (int byte = 0; byte < kRows * kBlockSize / 2; byte += kCacheLine)
        __builtin_prefetch(ahead + (index * kRows * kBlockSize / 2) + byte);
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        const int64_t block = (row(i) * rows.blocks) + index;
        add_block(decoder, rows.codes + (block * (kBlockSize / 2)), splat(rows.scales[block]), x + (index * kBlockSize),
                  stride, own[i]);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int token = 0; token < Tokens; ++token) sums[token][first + i] = own[i][token];
    }
  }
  for (int token = 0; token < Tokens; ++token) results[token] = sum_each(sums[token]);
}

// As multiply_codes, for any number of tokens, whose rows of `x` also hold u. Calls finish(token, its results).
template <typename Finish>
void multiply_tokens(const BlockDecoder& decoder, const CodeRows& rows, const Matrix& x, int64_t first_of_u,
                     Finish finish) {
  for (int64_t token = 0, count = 4; token < x.rows; token += count) {
    while (token + count > x.rows) count /= 2;
    const float* input = static_cast<const float*>(x.data) + (token * x.stride);
    Floats sums[4];
    const auto multiply = count == 4 ? multiply_codes<4> : count == 2 ? multiply_codes<2> : multiply_codes<1>;
    multiply(decoder, rows, input, input + first_of_u, x.stride, sums);
    for (int64_t i = 0; i < count; ++i) finish(token + i, sums[i]);
  }
}

inline void four_bit_projection(const Matrix& x, const kernels::FourBitProjection& projection, const Matrix& u,
                                const Matrix& residual, const Matrix& y) {
  const int64_t stride = x.columns + padded(u.columns, 16);
  float* inputs = workspace(Workspace::Shared, x.rows * stride);
  for (int64_t token = 0; token < x.rows; ++token) {
    float* own = inputs + (token * stride);
    order_like_codes({x, token}, own, x.columns);
    for (int module = 0; module < projection.count; ++module) {
      const kernels::LoraModule& lora = projection.modules[module].lora;
      for_vectors(lora.lora_rank, [&](int64_t i, int64_t n) {
        const int64_t rank = lora.first_lora_rank + i;
        store(lora.scale * Row(u, token).load(rank, n), own + x.columns + rank, n);
      });
    }
  }
  const BlockDecoder decoder(projection.codebook);
  for_output_ranges(y.columns, x.rows * x.columns, [&](Range outputs) {
    prefetch(inputs, stride);
    for_modules(projection, outputs, [&](int index, Range rows, int64_t first) {
      const kernels::FourBitProjection::Module& module = projection.modules[index];
      CodeRows::prefetch_start(module, rows.first, x.columns);
      for_vectors(rows.count, [&](int64_t row, int64_t n) {
        const CodeRows own(module, {rows.first + row, n}, x.columns);
        const int64_t column = outputs.first + first + row;
        multiply_tokens(decoder, own, floats_in(inputs, x.rows, stride, stride),
                        x.columns + module.lora.first_lora_rank, [&](int64_t token, Floats sums) {
                          if (residual.data != nullptr) sums += Row(residual, token).load(column, n);
                          Row(y, token).store(sums, column, n);
                        });
      });
    });
  });
}

}  // namespace finetune::simd::ISA
