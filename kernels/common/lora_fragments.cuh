#pragma once

#include "kernels/common/dropout.cuh"
#include "kernels/common/strip.cuh"
#include "kernels/fused.h"

// LoRA's low-rank matmuls on a strip's tile, with the factors in registers.
namespace finetune::kernels {

enum class Factor { A, B };

// LoRA's term for a tile: by pair of the pack, and then as in add_mma.
struct TileTerm {
  float sums[4][4];
};

// A factor's part for one tile and one group of ranks, as 2 x 4 matrices of 8 x 8. Matrix [h][j] has pair j of each of
// the tile's four packs, by pair h of each run of four ranks. A matrix's rows are the ranks for a, and the columns for
// b, as each factor lies in memory. That suits the forward pass; the backward pass needs the transposes.
struct LoraFragments {
  uint32_t pairs[2][4];

  template <typename T, Factor Kind>
  __device__ static LoraFragments read(const Matrix& factor, const RankGroup& group, const StripTile& tile) {
    // The offset has 32 bits, which halves the instructions and the registers that an address takes.
    const auto at = [&](int row, int column) {
      return row_of<T>(factor, 0) + ((static_cast<uint32_t>(factor.stride) * row) + column);
    };
    LoraFragments read = {};
    if constexpr (Kind == Factor::A) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int rank = (quad() / 2 * 4) + (h * 2) + (quad() % 2);
        if (rank >= group.lora_ranks) continue;
        const auto pack = PackBits<T>::at(at(group.first_lora_rank + rank, tile.column));
#pragma unroll
        for (int j = 0; j < 4; ++j) read.pairs[h][j] = pack.words[j];
      }
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Words<2> ranks = read_ranks(at(tile.partner + (j * 2) + (quad() % 2), first_rank(group)), group);
        read.pairs[0][j] = ranks[0];
        read.pairs[1][j] = ranks[1];
      }
    }
    return read;
  }

  // Where a matrix's columns are ranks, a thread has a run of four ranks, or zeros past the end of the group.
  __device__ static int first_rank(const RankGroup& group) { return group.first_lora_rank + (place_in_quad() * 4); }
  __device__ static Words<2> read_ranks(const void* first, const RankGroup& group) {
    return place_in_quad() * 4 < group.lora_ranks ? *static_cast<const Words<2>*>(first) : Words<2>{};
  }

  __device__ void transpose() {
#pragma unroll
    for (int i = 0; i < 8; ++i) pairs[i / 4][i % 4] = transposed(pairs[i / 4][i % 4]);
  }

  // Sums over the ranks. `upper` and `lower` are the thread's runs of ranks, in its two rows of the thin matrix.
  template <typename T>
  __device__ void add_term(const Words<2>& upper, const Words<2>& lower, TileTerm& term) const {
#pragma unroll
    for (int j = 0; j < 4; ++j)
      add_mma<T>(term.sums[j], {upper[0], lower[0], upper[1], lower[1]}, pairs[0][j], pairs[1][j]);
  }

  // Sums over the tile's columns. `sums` goes by pair of the thread's run of ranks, and then as in add_mma.
  template <typename T>
  __device__ void add_product(const TileBits<T>& tile, float (&sums)[2][4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int j = i / 2 * 2;
      add_mma<T>(sums[i % 2], {tile[0].words[j], tile[1].words[j], tile[0].words[j + 1], tile[1].words[j + 1]},
                 pairs[i % 2][j], pairs[i % 2][j + 1]);
    }
  }
};

template <typename T>
__device__ TileBits<T> drop(const TwoRows<PackMask>& masks, const TileBits<T>& tile) {
  return {masks[0].drop(tile[0]), masks[1].drop(tile[1])};
}

// values += term * scale, where the masks keep the element.
__device__ inline void add_kept(const TileTerm& term, const TwoRows<PackMask>& masks, float scale, TileValues& values) {
  for_elements([&](int half, int i) {
    if (masks[half].keeps(i)) values[half][i] += term.sums[i / 2][(half * 2) + (i % 2)] * scale;
  });
}

}  // namespace finetune::kernels
