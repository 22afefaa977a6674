#pragma once

#include <cstring>
#include <type_traits>

#include "kernels/common/launch.cuh"
#include "kernels/common/pack.cuh"

// PTX instructions that have no portable CUDA intrinsic. kernels/host/ptx.h emulates them on the host.
//
// A *pair* is two 16-bit numbers in a register, the first in the low half. The tensor cores spread an 8 x 8 matrix over
// a warp as one pair a thread: the four threads of a *quad* hold a row, and each has two neighbouring columns.
namespace finetune::kernels {

template <int N>
using Words = Pack<uint32_t, N>;

__device__ inline int warp_in_block() { return static_cast<int>(threadIdx.x / kWarp); }
__device__ inline int quad() { return static_cast<int>(threadIdx.x % kWarp / 4); }
__device__ inline int place_in_quad() { return static_cast<int>(threadIdx.x % 4); }

}  // namespace finetune::kernels

#ifndef __CUDACC__
#include "kernels/host/ptx.h"
#else

namespace finetune::kernels {

template <typename T>
using PairOf = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

template <typename To, typename From>
__device__ To same_bits(const From& from) {
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(to));
  return to;
}

template <typename T>
__device__ uint32_t round_to_pair(float first, float second) {
  if constexpr (std::is_same_v<T, __half>) {
    return same_bits<uint32_t>(__floats2half2_rn(first, second));
  } else {
    return same_bits<uint32_t>(__floats2bfloat162_rn(first, second));
  }
}

// bfloat16 has no arithmetic before sm_80, but runs on such GPUs never use bfloat16.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define FINETUNE_TURING 1
#else
#define FINETUNE_TURING 0
#endif

template <typename T>
__device__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  if constexpr (FINETUNE_TURING && !std::is_same_v<T, __half>) {
    __trap();
    return 0;
  } else {
    return same_bits<uint32_t>(__hmul2(same_bits<PairOf<T> >(a), same_bits<PairOf<T> >(b)));
  }
}

// sums += a b, by a whole warp: [16, 8] += [16, 16] [16, 8].
//   a     four 8 x 8 matrices: top left, bottom left, top right, bottom right
//   b     its upper and its lower 8 x 8 matrix, each transposed: a quad holds a column
//   sums  two neighbouring columns of the quad's row, and then of the row 8 below
template <typename T>
__device__ void add_mma(float (&sums)[4], const Words<4>& a, uint32_t b_upper, uint32_t b_lower) {
#define FINETUNE_SUMS "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
  if constexpr (FINETUNE_TURING && !std::is_same_v<T, __half>) {
    __trap();
  } else if constexpr (FINETUNE_TURING) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};\n"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
        : FINETUNE_SUMS
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_upper), "r"(b_lower));
  } else if constexpr (std::is_same_v<T, __half>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : FINETUNE_SUMS
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_upper), "r"(b_lower));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : FINETUNE_SUMS
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_upper), "r"(b_lower));
  }
#undef FINETUNE_SUMS
}

// Loads four 8 x 8 matrices from shared memory, or their transposes. Lane 8 m + r gives the address of row r of matrix
// m.
template <bool Transposed, typename T>
__device__ Words<4> load_matrices(const T* row) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
  Words<4> pairs;
#define FINETUNE_LOAD(form)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])        \
               : "r"(address)                                                          \
               : "memory")
  if constexpr (Transposed) {
    FINETUNE_LOAD(".trans");
  } else {
    FINETUNE_LOAD("");
  }
#undef FINETUNE_LOAD
  return pairs;
}

// Transposes an 8 x 8 matrix that is spread over a warp.
__device__ inline uint32_t transposed(uint32_t pair) {
  uint32_t result = 0;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

// table[Stride * one byte of the word], in shared memory. The compiler would take four instructions for the address.
template <int Stride>
__device__ uint32_t look_up_byte(const uint32_t* table, uint32_t word, int byte) {
  uint32_t address = 0;
  asm("mad.lo.u32 %0, %1, %2, %3;"
      : "=r"(address)
      : "r"(__byte_perm(word, 0, 0x4440 + byte)), "n"(4 * Stride),
        "r"(static_cast<uint32_t>(__cvta_generic_to_shared(table))));
  return *static_cast<const uint32_t*>(__cvta_shared_to_generic(address));
}

// __expf and __fdividef would spend five more instructions on subnormal numbers.
__device__ inline float sigmoid_of(float x) {
  float result = 0;
  asm("ex2.approx.ftz.f32 %0, %1;\nadd.f32 %0, %0, 1.0;\nrcp.approx.ftz.f32 %0, %0;"
      : "=f"(result)
      : "f"(x * -1.442695041F));
  return result;
}

// Byte i of the result is the byte of (low, high) that nibble i of the selector names. The nibbles are below 8, which
// __byte_perm would spend an instruction to ensure.
__device__ inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t picked = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
  return picked;
}

// A kernel's only shared memory, where that may exceed the 48 KiB that __shared__ variables can have.
template <typename Memory>
__device__ Memory& large_shared() {
  extern __shared__ __align__(1024) char bytes[];
  return *reinterpret_cast<Memory*>(bytes);
}

// Loads 16 bytes that will not be read again, and marks them to be evicted first.
template <typename Bits>
__device__ Bits read_once(const void* address) {
  return same_bits<Bits>(__ldcs(static_cast<const uint4*>(address)));
}

}  // namespace finetune::kernels

#endif
