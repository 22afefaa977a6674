#pragma once

#include <cuda_runtime.h>

#include <array>
#include <bit>
#include <stdexcept>

// The instructions of kernels/common/ptx.cuh, with the layouts that the PTX manual gives for their registers.
// The manual calls a lane's quad its groupID, and the lane's place in the quad its threadID_in_group.
namespace finetune::kernels {

template <typename T>
std::array<float, 2> floats_of_pair(uint32_t pair) {
  const auto halves = std::bit_cast<std::array<T, 2>>(pair);
  return {static_cast<float>(halves[0]), static_cast<float>(halves[1])};
}

template <typename T>
uint32_t round_to_pair(float first, float second) {
  return std::bit_cast<uint32_t>(std::array{static_cast<T>(first), static_cast<T>(second)});
}

template <typename T>
uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  const auto left = floats_of_pair<T>(a);
  const auto right = floats_of_pair<T>(b);
  return round_to_pair<T>(left[0] * right[0], left[1] * right[1]);
}

// mma.m16n8k16. A lane offers its elements a0 to a7, and then b0 to b3.
//   ai  row groupID, plus 8 for i = 2, 3, 6, 7;  column 2 threadID_in_group + i % 2, plus 8 for i >= 4
//   bi  row 2 threadID_in_group + i % 2, plus 8 for i >= 2;  column groupID
//   ci  row groupID, plus 8 for i >= 2;  column 2 threadID_in_group + i % 2
template <typename T>
void add_mma(float (&sums)[4], const Pack<uint32_t, 4>& a, uint32_t b_upper, uint32_t b_lower) {
  const unsigned lane = threadIdx.x % 32;
  const Offer* lanes = exchange_in_warp(std::bit_cast<Offer>(
      std::array{floats_of_pair<T>(a[0]), floats_of_pair<T>(a[1]), floats_of_pair<T>(a[2]), floats_of_pair<T>(a[3]),
                 floats_of_pair<T>(b_upper), floats_of_pair<T>(b_lower)}));
  for (unsigned i = 0; i < 4; ++i) {
    const unsigned row = (lane / 4) + (i / 2 * 8);
    const unsigned column = (lane % 4 * 2) + (i % 2);
#pragma GCC unroll 16
    for (unsigned k = 0; k < 16; ++k) {
      sums[i] += lanes[(row % 8 * 4) + (k % 8 / 2)][(k / 8 * 4) + (row / 8 * 2) + (k % 2)] *
                 lanes[(column * 4) + (k % 8 / 2)][8 + (k / 8 * 2) + (k % 2)];
    }
  }
}

// ldmatrix.m8n8.x4. Lanes 8 m to 8 m + 7 give the rows of matrix m, each 16 aligned bytes. In register m, lane 4 r + c
// / 2 gets the element (r, c); or with .trans, the element (c, r).
template <bool Transposed, typename T>
Pack<uint32_t, 4> load_matrices(const T* row) {
  if (reinterpret_cast<uintptr_t>(row) % 16 != 0) throw std::logic_error("a matrix's row is not aligned");
  Offer own{};
  for (size_t i = 0; i < 8; ++i) own[i] = std::bit_cast<uint16_t>(row[i]);
  const Offer* lanes = exchange_in_warp(own);
  const unsigned lane = threadIdx.x % 32;
  Pack<uint32_t, 4> pairs{};
  for (unsigned i = 0; i < 8; ++i) {
    const unsigned column = (lane % 4 * 2) + (i % 2);
    const Offer* rows = lanes + (size_t{i / 2} * 8);
    pairs.values[i / 2] |= static_cast<uint32_t>(Transposed ? rows[column][lane / 4] : rows[lane / 4][column])
                           << (i % 2 * 16);
  }
  return pairs;
}

// movmatrix. Lane 4 r + c / 2 holds the element (r, c).
inline uint32_t transposed(uint32_t pair) {
  const unsigned lane = threadIdx.x % 32;
  const Offer* lanes = exchange_in_warp({static_cast<float>(pair & 0xFFFFU), static_cast<float>(pair >> 16U)});
  const auto element = [&](unsigned row, unsigned column) {
    return static_cast<uint32_t>(lanes[(row * 4) + (column / 2)][column % 2]);
  };
  return element(lane % 4 * 2, lane / 4) | (element((lane % 4 * 2) + 1, lane / 4) << 16U);
}

template <int Stride>
uint32_t look_up_byte(const uint32_t* table, uint32_t word, int byte) {
  return table[size_t{Stride} * (word >> (8 * byte) & 255U)];
}

inline float sigmoid_of(float x) { return 1 / (1 + expf(-x)); }

// prmt, in its default mode.
inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  if ((selector & 0x8888U) != 0) throw std::logic_error("a selector asks for a byte's sign");
  const auto bytes = std::bit_cast<std::array<uint8_t, 8>>(std::array{low, high});
  const auto pick = [&](unsigned i) { return bytes[selector >> (4 * i) & 7U]; };
  return std::bit_cast<uint32_t>(std::array{pick(0), pick(1), pick(2), pick(3)});
}

template <typename Memory>
Memory& large_shared() {
  static Memory memory;
  return memory;
}

template <typename Bits>
Bits read_once(const void* address) {
  return *static_cast<const Bits*>(address);
}

}  // namespace finetune::kernels
