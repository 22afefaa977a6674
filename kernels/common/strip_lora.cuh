#pragma once

#include "kernels/common/fp8.cuh"
#include "kernels/common/strip.cuh"
#include "kernels/fused.h"

// LoRA's low-rank matmuls on a strip's tiles. The factors are small, and are read from L2 directly into registers.
namespace finetune::kernels {

enum class Factor { A, B };

// A factor's part for one tile and one group of ranks, as 2 x 4 matrices of 8 x 8. Matrix [h][j] has pair j of each of
// the tile's four packs, by pair h of each run of four ranks. A matrix's rows are the ranks for a, and the columns for
// b, as each factor lies in memory.
struct LoraFragments {
  uint32_t pairs[2][4];

  template <typename T, Factor Kind>
  __device__ static LoraFragments read(const Matrix& factor, const LoraFactor::Group& group, const StripTile& tile) {
    const auto at = [&](int row, int column) { return element_at(row_of<T>(factor, 0), factor.stride, row, column); };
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
  __device__ static int first_rank(const LoraFactor::Group& group) {
    return group.first_lora_rank + (place_in_quad() * 4);
  }
  __device__ static Words<2> read_ranks(const void* first, const LoraFactor::Group& group) {
    return place_in_quad() * 4 < group.lora_ranks ? *static_cast<const Words<2>*>(first) : Words<2>{};
  }

  __device__ void transpose() {
#pragma unroll
    for (int i = 0; i < 8; ++i) pairs[i / 4][i % 4] = transposed(pairs[i / 4][i % 4]);
  }
};

// Calls body(index, group) for the groups that are not all zero on the tile, which are the same for the whole warp.
// Unrolling makes the index a constant: a variable index would copy the kernel's arguments to local memory.
template <Factor Kind, typename Body>
__device__ void for_groups(const LoraFactor& factor, const StripTile& tile, Body body) {
#pragma unroll
  for (int index = 0; index < LoraFactor::kMostGroups; ++index) {
    if (index >= factor.count) break;
    const LoraFactor::Group& group = factor.groups[index];
    if (Kind == Factor::A || (tile.first < group.end_column && tile.end > group.first_column)) body(index, group);
  }
}

// Bit i says whether dropout keeps element i of the token's pack.
__device__ inline uint32_t kept_in_pack(const DropoutMask& mask, int64_t token, const StripTile& tile) {
  return mask.kept_of_eight(mask.row_key(token), tile.column);
}

// Converts the loaded bits of a matmul's tile to float32, and applies the row scales and LoRA's term.
template <typename T, Factor Kind>
__device__ TileValues finish_tile(const Strip<T>& strip, const Unfinished& result, const StripTile& tile,
                                  const TileBits<T>& bits) {
  TileValues values = strip.floats(bits);
  if (result.row_scales != nullptr) {
    const TwoRows<float> scales = {result.row_scales[strip.token(0)], result.row_scales[strip.token(1)]};
    for_elements([&](int half, int i) { values[half][i] *= scales[half]; });
  }
  for_groups<Kind>(result.right, tile, [&](int /*index*/, const LoraFactor::Group& group) {
    const int rank = LoraFragments::first_rank(group);
    const Words<2> upper = LoraFragments::read_ranks(strip.at(result.left, 0, rank), group);
    const Words<2> lower = LoraFragments::read_ranks(strip.at(result.left, 1, rank), group);
    LoraFragments right = LoraFragments::read<T, Kind>(result.right.values, group, tile);
    if constexpr (Kind == Factor::A) right.transpose();
    float term[4][4] = {};  // by pair of the pack
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      add_mma<T>(term[j], {upper[0], lower[0], upper[1], lower[1]}, right.pairs[0][j], right.pairs[1][j]);
    }
    TwoRows<uint32_t> kept = {0xFFU, 0xFFU};
    float scale = 1;
    if (Kind == Factor::A && group.mask.probability > 0) {
      kept = {kept_in_pack(group.mask, strip.token(0), tile), kept_in_pack(group.mask, strip.token(1), tile)};
      scale = __fdividef(1, 1 - group.mask.probability);
    }
    for_elements([&](int half, int i) {
      if ((kept[half] >> i) % 2 != 0) values[half][i] += term[i / 2][(half * 2) + (i % 2)] * scale;
    });
  });
  return values;
}

// As above, and also rounds the tile and writes it back.
template <typename T, Factor Kind>
__device__ TileBits<T> finish_in_place(const Strip<T>& strip, const Unfinished& result, const StripTile& tile,
                                       const TileBits<T>& bits) {
  if (result.finished.data == nullptr) return bits;
  const auto finished = strip.round(tile, finish_tile<T, Kind>(strip, result, tile, bits));
  strip.write(result.finished, tile, finished);
  return finished;
}

// Writes a strip's result tile by tile, and finally the result's product with the factor and its FP8 copy. Both are
// computed from the rounded values, and so equal what separate kernels would give.
template <typename T, Factor Kind>
class StripWriter {
 public:
  __device__ StripWriter(const Strip<T>& strip, const FusedResult& result) : strip_(strip), result_(result) {}

  __device__ void write(const StripTile& tile, const TileBits<T>& bits) {
    strip_.write(result_.values, tile, bits);
    if (result_.fp8.data != nullptr) {
      const TileValues stored = strip_.floats(bits);
      for_elements([&](int half, int i) { largest_[half] = fmaxf(largest_[half], fabsf(stored[half][i])); });
    }
    for_groups<Kind>(result_.right, tile, [&](int index, const LoraFactor::Group& group) {
      LoraFragments right = LoraFragments::read<T, Kind>(result_.right.values, group, tile);
      if constexpr (Kind == Factor::B) right.transpose();
      auto left = bits;
      if (Kind == Factor::A && group.mask.probability > 0) {  // kept values are scaled once, in the sums
        left[0].keep(kept_in_pack(group.mask, strip_.token(0), tile));
        left[1].keep(kept_in_pack(group.mask, strip_.token(1), tile));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int j = i / 2 * 2;
        add_mma<T>(sums_[index][i % 2],
                   {left[0].words[j], left[1].words[j], left[0].words[j + 1], left[1].words[j + 1]},
                   right.pairs[i % 2][j], right.pairs[i % 2][j + 1]);
      }
    });
  }

  // All the block's threads must call this function.
  __device__ void finish() const {
    if (result_.right.count > 0) write_product();
    if (result_.fp8.data != nullptr) write_fp8();
  }

 private:
  static_assert(kStripWarps == kStripRows, "these two give each warp a row");
  __device__ static int64_t row_of_warp() { return Strip<T>::first_token() + (threadIdx.x / kWarp); }

  // Adds up the warps' sums, in a fixed order.
  __device__ void write_product() const {
    __shared__ Floats<4> of_warp[kStripWarps][kStripRows][kGroupRanks / 4];
    const auto lane = static_cast<int>(threadIdx.x % kWarp);
    const bool stores = row_of_warp() < result_.product.rows;
    for (int rank = lane; stores && rank < result_.product.columns; rank += kWarp) {
      row_of<T>(result_.product, row_of_warp())[rank] = static_cast<T>(0.0F);
    }
#pragma unroll
    for (int index = 0; index < LoraFactor::kMostGroups; ++index) {
      if (index >= result_.right.count) break;
      const LoraFactor::Group& group = result_.right.groups[index];
      const auto& [first, second] = sums_[index];
      __syncthreads();
      of_warp[threadIdx.x / kWarp][quad()][place_in_quad()] = {first[0], first[1], second[0], second[1]};
      of_warp[threadIdx.x / kWarp][quad() + 8][place_in_quad()] = {first[2], first[3], second[2], second[3]};
      __syncthreads();
      if (!stores || lane >= group.lora_ranks) continue;
      float sum = 0;
      for (const auto& rows : of_warp) sum += rows[threadIdx.x / kWarp][lane / 4][lane % 4];
      row_of<T>(result_.product, row_of_warp())[group.first_lora_rank + lane] =
          static_cast<T>(sum * group.mask.scale());
    }
  }

  // Starts at the row's end, which was written last and so is most likely to be cached.
  __device__ void write_fp8() const {
    constexpr int kInFlight = 4;
    constexpr int kStride = kWarp * kPack;
    const float largest = Strip<T>::template reduce_rows<Max>(largest_)[threadIdx.x / kWarp];
    const Matrix& values = result_.values;
    if (row_of_warp() >= values.rows) return;
    if (threadIdx.x % kWarp == 0) result_.fp8.scales[row_of_warp()] = largest / kLargestFp8;
    const float factor = kLargestFp8 / largest;
    const T* source = row_of<T>(values, row_of_warp());
    Fp8* target = static_cast<Fp8*>(result_.fp8.data) + (row_of_warp() * values.columns);
    for (auto last = static_cast<int>(values.columns - kPack - (threadIdx.x % kWarp * kPack)); last >= 0;
         last -= kInFlight * kStride) {
      PackBits<T> packs[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (last >= i * kStride) packs[i] = PackBits<T>::at(source + last - (i * kStride));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        Floats<kPack> scaled = packs[i].floats();
        for (int j = 0; j < kPack; ++j) scaled[j] *= factor;
        if (last >= i * kStride) store(target + last - (i * kStride), scaled);
      }
    }
  }

  const Strip<T>& strip_;
  const FusedResult& result_;
  float sums_[LoraFactor::kMostGroups][2][4] = {};  // by pair of each run of four ranks, and then as in add_mma
  TwoRows<float> largest_ = {1e-30F, 1e-30F};       // a row of zeros still needs a scale
};

}  // namespace finetune::kernels
