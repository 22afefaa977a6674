#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "simd/isa/lanes.h"
#include "simd/kernels.h"

// The kernels' building blocks: rows of any type, loops over rows, and functions of a vector.
namespace finetune::simd::ISA {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kElementsPerTask = 16 << 10;  // a few microseconds of work

struct Range {
  int64_t first;
  int64_t count;

  int64_t end() const { return first + count; }
};

inline int64_t count_pieces(int64_t count, int64_t size) { return (count + size - 1) / size; }
inline int64_t padded(int64_t count, int64_t multiple) { return count_pieces(count, multiple) * multiple; }
inline Range piece(int64_t index, int64_t size, int64_t count) {
  return {index * size, std::min(size, count - (index * size))};
}

// Calls body(first element, how many) for each vector of a row. Only the last is not full.
template <typename Body>
[[gnu::always_inline]] inline void for_vectors(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, count - i);
}

// Calls body(row) for each row, on all threads.
template <typename Body>
void for_rows(int64_t rows, int64_t columns, Body body) {
  const int64_t size = count_pieces(kElementsPerTask, std::max<int64_t>(columns, 1));
  parallel(
      count_pieces(rows, size), [&](int64_t task) __attribute__((flatten)) {
        const Range own = piece(task, size, rows);
        for (int64_t row = own.first; row < own.end(); ++row) body(row);
      });
}

inline Floats splat(float value) { return value - Floats{}; }

inline Ints lane_numbers() {
  Ints numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

inline Floats load(const float* from, int64_t count = kLanes) { return load_bytes<Floats>(from, 4 * count); }
inline void store(Floats values, float* to, int64_t count = kLanes) { store_bytes(values, to, 4 * count); }

// Finite numbers as bfloat16, rounded to nearest even, in the upper half of each lane.
inline Words upper_half(Floats x) {
  const auto bits = cast<Words>(x);
  return (bits + 0x7FFFU + ((bits >> 16U) & 1U)) & 0xFFFF0000U;
}

inline Shorts to_bfloat16(Floats x) {
  return narrow((cast<Words>(x) & 0x7FFFFFFFU) > 0x7F800000U ? 0x7FC0U + Words{} : upper_half(x) >> 16U);
}

// One row of a matrix. Its type is tested at each use, which costs little beside the memory that it moves.
struct Row {
  Row(void* data, DType dtype) : data(static_cast<char*>(data)), dtype(dtype) {}
  Row(const Matrix& matrix, int64_t row)
      : Row(static_cast<char*>(matrix.data) + (row * matrix.stride * size_of(matrix.dtype)), matrix.dtype) {}

  [[gnu::always_inline]] Floats load(int64_t first, int64_t count = kLanes) const {
    if (dtype == DType::Float32) return load_bytes<Floats>(data + (4 * first), 4 * count);
    const auto bits = load_bytes<Shorts>(data + (2 * first), 2 * count);
    return dtype == DType::BFloat16 ? cast<Floats>(widen(bits) << 16U) : from_half(bits);
  }

  [[gnu::always_inline]] void store(Floats values, int64_t first, int64_t count = kLanes) const {
    if (dtype == DType::Float32) return store_bytes(values, data + (4 * first), 4 * count);
    store_bytes(dtype == DType::BFloat16 ? to_bfloat16(values) : to_half(values), data + (2 * first), 2 * count);
  }

  char* data;
  DType dtype;
};

// For inner loops: `body` is compiled once for each type, and is given the type as a constant.
template <typename Body>
[[gnu::always_inline]] inline void with_type(DType dtype, Body body) {
  if (dtype == DType::Float32) return body(std::integral_constant<DType, DType::Float32>());
  if (dtype == DType::BFloat16) return body(std::integral_constant<DType, DType::BFloat16>());
  body(std::integral_constant<DType, DType::Float16>());
}

inline Matrix block_of(const Matrix& matrix, Range rows, Range columns) {
  return {Row(matrix, rows.first).data + (columns.first * size_of(matrix.dtype)), matrix.dtype, rows.count,
          columns.count, matrix.stride};
}

inline Matrix floats_in(float* data, int64_t rows, int64_t columns, int64_t stride) {
  return {data, DType::Float32, rows, columns, stride};
}

// Fetches `count` values into the L2 cache. They need not exist.
template <typename T>
[[gnu::always_inline]] inline void prefetch(const T* values, int64_t count) {
  const auto start = reinterpret_cast<uintptr_t>(values);
  for (uintptr_t line = start / kCacheLine * kCacheLine; line < start + (count * sizeof(T)); line += kCacheLine)
    __builtin_prefetch(reinterpret_cast<const char*>(values) + (line - start), 0, 2);
  asm volatile("");  // GCC would otherwise drop the call of a function that only prefetches
}

[[gnu::always_inline]] inline void prefetch(const Row& row, Range columns) {
  prefetch(row.data + (columns.first * size_of(row.dtype)), columns.count * size_of(row.dtype));
}

inline void copy_row(const Row& from, const Row& to, int64_t count) {
  for_vectors(count, [&](int64_t i, int64_t n) { to.store(from.load(i, n), i, n); });
}

inline void clear_row(const Row& row, int64_t count) { std::memset(row.data, 0, count * size_of(row.dtype)); }

inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

template <typename Combine>
float reduce(Floats x, Combine combine) {
  for (int lanes = kLanes; lanes > 1; lanes /= 2) {
    const auto [low, high] = zip(x, x);
    x = combine(low, high);
  }
  return x[0];
}
inline float sum_of(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}
inline float largest_of(Floats x) { return reduce(x, larger); }

// Lane i of the result is the sum of vectors[i], which are overwritten.
[[gnu::always_inline]] inline Floats sum_each(Floats (&vectors)[kLanes]) {
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i) {
      const auto [low, high] = zip(vectors[i], vectors[i + half]);
      vectors[i] = low + high;
    }
  }
  return vectors[0];
}

[[gnu::always_inline]] inline void transpose(Floats (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Pair pairs[kLanes / 2];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) pairs[i] = zip(rows[i], rows[i + (kLanes / 2)]);
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      rows[2 * i] = pairs[i].first;
      rows[(2 * i) + 1] = pairs[i].second;
    }
  }
}

// e^x = 2^n e^r with |r| <= ln(2) / 2, where seven terms of the series are accurate to the last place. NaN stays NaN.
// Below e^-60 the result is 0: no sum would notice, and products of such numbers are denormal, which is slow.
inline Floats exp(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // adding this leaves the nearest integer in the lowest bits
  const Floats bounded = x > 88 ? splat(88) : x;
  const Floats shifted = multiply_add(bounded, splat(std::numbers::log2e_v<float>), splat(kRounder));
  const Floats n = shifted - kRounder;
  constexpr float kHigh = 22713.0F / 32768;  // ln(2) = kHigh + kLow, where n * kHigh is exact
  constexpr auto kLow = static_cast<float>(std::numbers::ln2 - kHigh);
  const Floats r = multiply_add(n, splat(-kLow), multiply_add(n, splat(-kHigh), bounded));
  Floats series = splat(1.0F / 5040);
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = multiply_add(series, r, splat(term));
  }
  return x < -60 ? Floats{} : series * cast<Floats>((cast<Words>(shifted) + 127U) << 23U);
}

inline Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }

// Near 0, 2 sigmoid(2x) - 1 loses digits, so a Taylor series is used there.
inline Floats tanh(Floats x) {
  const Floats square = x * x;
  const Floats series = x * (1 + (square * (-1.0F / 3 + (square * (2.0F / 15 - (square * (17.0F / 315)))))));
  return square < 0.03F ? series : (2 * sigmoid(2 * x)) - 1;
}

inline Floats soft_capped(Floats x, float cap) { return cap > 0 ? cap * tanh(x / cap) : x; }
inline Floats soft_cap_slope(Floats capped, float cap) {
  return cap > 0 ? 1 - (capped * capped / (cap * cap)) : splat(1);
}

// Applies one token's dropout mask to `count` values, from a `first_channel` that is a multiple of 4. As in
// kernels/random.h, a 64-bit draw serves four channels, so one vector of draws serves two vectors of values.
inline void drop(const kernels::DropoutMask& mask, int64_t token, int64_t first_channel, float* values, int64_t count) {
  constexpr uint64_t kStep = 0x9E3779B97F4A7C15ULL;
  Longs keys{};
  for (int i = 0; i < kLanes / 2; ++i) keys[i] = ((first_channel / 4) + i + 1) * kStep;
  keys += mask.row_key(token);
  const uint32_t threshold = mask.threshold();
  const Floats scale = splat(mask.scale());
  for (int64_t first = 0; first < count; first += 2 * kLanes, keys += kLanes / 2 * kStep) {
    Longs bits = (keys ^ (keys >> 30U)) * 0xBF58476D1CE4E5B9ULL;
    bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBULL;
    bits ^= bits >> 31U;
    Shorts draws[2];
    std::memcpy(draws, &bits, sizeof(bits));
    for (int64_t half = 0, i = first; half < 2 && i < count; ++half, i += kLanes) {
      const int64_t n = std::min<int64_t>(kLanes, count - i);
      store(load(values + i, n) * (widen(draws[half]) < threshold ? Floats{} : scale), values + i, n);
    }
  }
}

}  // namespace finetune::simd::ISA
