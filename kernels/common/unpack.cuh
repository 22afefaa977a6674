#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/common/packed_runs.h"
#include "kernels/common/ptx.cuh"

// One thread turns a run of a packed weight into floats.
namespace finetune::kernels {

// The Device of PackedRuns.
struct OnGpu {
  struct Codes {
    uint32_t a, b, c, d;

    __device__ Codes operator&(uint32_t mask) const { return {a & mask, b & mask, c & mask, d & mask}; }
    __device__ Codes operator^(uint32_t mask) const { return {a ^ mask, b ^ mask, c ^ mask, d ^ mask}; }
    __device__ Codes operator|(Codes other) const { return {a | other.a, b | other.b, c | other.c, d | other.d}; }
    __device__ Codes operator>>(unsigned bits) const { return {a >> bits, b >> bits, c >> bits, d >> bits}; }
    __device__ Codes operator<<(unsigned bits) const { return {a << bits, b << bits, c << bits, d << bits}; }
  };

  // ggml's blocks are not aligned, so this reads the words that hold the bytes. Memory is allocated in whole words.
  __device__ static Codes load(const uint8_t* address) {
    const auto skipped = static_cast<unsigned>(reinterpret_cast<uintptr_t>(address) % 4);
    const auto* words = reinterpret_cast<const uint32_t*>(address - skipped);
    const uint32_t selector = 0x3210U + (skipped * 0x1111U);
    const uint32_t last = skipped > 0 ? words[4] : 0;
    return {pick_bytes(words[0], words[1], selector), pick_bytes(words[1], words[2], selector),
            pick_bytes(words[2], words[3], selector), pick_bytes(words[3], last, selector)};
  }

  template <typename T>
  __device__ static T read(const uint8_t* address) {
    return *reinterpret_cast<const T*>(address);
  }

  // A selector has a nibble for each byte, and sees only 8 entries: so a code's top bit chooses between two picks.
  __device__ static Codes look_up(Codes table, Codes codes) {
    const auto four = [&](uint32_t bytes) {
      const uint32_t nibbles = pick_bytes(bytes | (bytes >> 4U), 0, 0x4420);
      const uint32_t entries = nibbles & 0x7777U;
      return pick_bytes(pick_bytes(table.a, table.b, entries), pick_bytes(table.c, table.d, entries),
                        ((nibbles >> 1U) & 0x4444U) | 0x3210U);
    };
    return {four(codes.a), four(codes.b), four(codes.c), four(codes.d)};
  }

  __device__ static Codes spread(uint64_t stream, unsigned bits) { return spread_by_shifts<Codes>(stream, bits); }
  __device__ static float from_bits(uint32_t word) { return __uint_as_float(word); }
  __device__ static float from_half(uint32_t bits) {
    return static_cast<float>(__ushort_as_half(static_cast<uint16_t>(bits)));
  }
};

using UnpackedRun = Floats<kPack>[kPackedRun / kPack];

__device__ inline void unpack(const PackedWeight& weight, int row, int column, UnpackedRun& out) {
  using Runs = PackedRuns<OnGpu>;
  const Runs::Run run = Runs::read(weight, row, column);
  const uint32_t words[] = {run.codes.a, run.codes.b, run.codes.c, run.codes.d};
  const auto fill = [&](auto value_of) {
#pragma unroll
    for (int i = 0; i < kPackedRun; ++i) out[i / kPack][i % kPack] = value_of(words[i / 4], i);
  };
  // Put below 2^23, a byte becomes a float in one instruction of the fast kind, where a conversion is of the slow kind.
  const auto less = [](uint32_t word, int i, float zero) {
    return __uint_as_float(pick_bytes(word, 0x4B000000U, 0x7440U + (i % 4))) - (0x1p23F + zero);
  };
  if (weight.format.packing == Packing::E4M3) {
    fill([&](uint32_t word, int i) { return Runs::from_e4m3(word >> (i % 4 * 8)) * run.scale; });
  } else if (Runs::is_scattered(weight)) {
    fill([&](uint32_t word, int i) {
      const Runs::Run own = Runs::of_column(weight, row, column + i);
      return less(word, i, own.zero) * own.scale;
    });
  } else {
    fill([&](uint32_t word, int i) { return (less(word, i, run.zero) * run.scale) - run.minimum; });
  }
}

}  // namespace finetune::kernels
