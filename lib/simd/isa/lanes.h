#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#pragma GCC diagnostic push  // GCC 12 warns of the undefined values that its own intrinsics start from
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <c10/util/Half.h>
#endif

// The compiler's vector types, and the few operations on them that need a particular instruction.
//
// This folder is compiled once for each instruction set, into the namespace ISA. For an inline function outside ISA the
// linker keeps an arbitrary copy, which may use unsupported instructions. So this folder uses no containers.
namespace finetune::simd::ISA {

#ifdef __AVX512F__
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

struct Pair {
  Floats first;
  Floats second;
};

// Sixteen values, to be looked up by a code.
struct Codebook {
  Floats parts[16 / kLanes];
};

// The first bytes of a vector. The rest are loaded as zeros.
template <typename Vector>
Vector load_bytes(const void* from, int64_t count = sizeof(Vector)) {
  Vector vector{};
  if (count == sizeof(Vector)) {
    std::memcpy(&vector, from, sizeof(Vector));
    return vector;
  }
#ifdef __AVX512F__
  const __m512i wide = _mm512_maskz_loadu_epi8((uint64_t{1} << count) - 1, from);
  std::memcpy(&vector, &wide, sizeof(Vector));
#else
  std::memcpy(&vector, from, count);
#endif
  return vector;
}

template <typename Vector>
void store_bytes(Vector vector, void* to, int64_t count = sizeof(Vector)) {
  if (count == sizeof(Vector)) {
    std::memcpy(to, &vector, sizeof(Vector));
    return;
  }
#ifdef __AVX512F__
  __m512i wide{};
  std::memcpy(&wide, &vector, sizeof(Vector));
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << count) - 1, wide);
#else
  std::memcpy(to, &vector, count);
#endif
}

template <typename To, typename From>
To cast(From bits) {
  return std::bit_cast<To>(bits);
}

// For each set of instructions:
//   multiply_add(a, b, c)  a * b + c
//   widen, narrow          between 16 or 8 bits and 32, without a sign
//   from_half, to_half     float16
//   zip(a, b)              a[0], b[0], a[1], b[1], ...
//   look_up(book, codes)   by each lane's lowest four bits

#ifdef __AVX512F__

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Words widen(Shorts x) { return cast<Words>(_mm512_cvtepu16_epi32(cast<__m256i>(x))); }
inline Words widen(const uint8_t* bytes) { return cast<Words>(_mm512_cvtepu8_epi32(_mm_loadu_epi8(bytes))); }
inline Shorts narrow(Words x) { return cast<Shorts>(_mm512_cvtepi32_epi16(cast<__m512i>(x))); }
inline Floats from_half(Shorts x) { return _mm512_cvtph_ps(cast<__m256i>(x)); }
inline Shorts to_half(Floats x) { return cast<Shorts>(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

inline Pair zip(Floats a, Floats b) {
  const Ints order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  return {_mm512_permutex2var_ps(a, cast<__m512i>(order), b), _mm512_permutex2var_ps(a, cast<__m512i>(order + 8), b)};
}

inline Floats look_up(const Codebook& book, Words codes) {
  return _mm512_permutexvar_ps(cast<__m512i>(codes), book.parts[0]);
}

#elif defined(__AVX2__)

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Words widen(Shorts x) { return cast<Words>(_mm256_cvtepu16_epi32(cast<__m128i>(x))); }
inline Words widen(const uint8_t* bytes) { return cast<Words>(_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes))); }
inline Shorts narrow(Words x) { return __builtin_convertvector(x, Shorts); }
inline Floats from_half(Shorts x) { return _mm256_cvtph_ps(cast<__m128i>(x)); }
inline Shorts to_half(Floats x) { return cast<Shorts>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

inline Pair zip(Floats a, Floats b) {
  const Floats low = _mm256_unpacklo_ps(a, b);
  const Floats high = _mm256_unpackhi_ps(a, b);
  return {_mm256_permute2f128_ps(low, high, 0x20), _mm256_permute2f128_ps(low, high, 0x31)};
}

inline Floats look_up(const Codebook& book, Words codes) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(book.parts[0], cast<__m256i>(codes)),
                          _mm256_permutevar8x32_ps(book.parts[1], cast<__m256i>(codes)), cast<Floats>(codes << 28U));
}

#else

inline Floats multiply_add(Floats a, Floats b, Floats c) { return (a * b) + c; }
inline Words widen(Shorts x) { return __builtin_convertvector(x, Words); }
inline Words widen(const uint8_t* bytes) { return Words{bytes[0], bytes[1], bytes[2], bytes[3]}; }
inline Shorts narrow(Words x) { return __builtin_convertvector(x, Shorts); }

inline Floats from_half(Shorts x) {
  Floats result{};
  for (int i = 0; i < kLanes; ++i) result[i] = c10::Half(x[i], c10::Half::from_bits());
  return result;
}

inline Shorts to_half(Floats x) {
  Shorts result{};
  for (int i = 0; i < kLanes; ++i) result[i] = c10::Half(x[i]).x;
  return result;
}

inline Pair zip(Floats a, Floats b) { return {Floats{a[0], b[0], a[1], b[1]}, Floats{a[2], b[2], a[3], b[3]}}; }

inline Floats look_up(const Codebook& book, Words codes) {
  Floats result{};
  for (int i = 0; i < kLanes; ++i) result[i] = book.parts[codes[i] / 4 % 4][codes[i] % 4];
  return result;
}

#endif

}  // namespace finetune::simd::ISA
