#pragma once

#include "kernels/common/fp8.cuh"
#include "kernels/common/lora_fragments.cuh"

// LoRA's work in a block that has one whole strip. The factors are read from L2, tile by tile.
namespace finetune::kernels {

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

// A factor's parts for one tile. The first `Early` groups that the tile has are loaded beside the tile itself. Further
// groups, which a LoRA rank above 16 makes, would not fit in the registers, and are loaded on use.
template <typename T, Factor Kind, int Early>
struct FactorTile {
  LoraFragments early[Early > 0 ? Early : 1] = {};

  __device__ FactorTile(const LoraFactor& factor, const StripTile& tile) {
    int nth = 0;
    for_groups<Kind>(factor, tile, [&](int /*index*/, const LoraFactor::Group& group) {
#pragma unroll
      for (int i = 0; i != Early; ++i) {
        if (i == nth) early[i] = LoraFragments::read<T, Kind>(factor.values, group, tile);
      }
      ++nth;
    });
  }

  // Calls body(index, group, fragments).
  template <typename Body>
  __device__ void for_each(const LoraFactor& factor, const StripTile& tile, Body body) const {
    static_assert(Kind == Factor::A || Early <= 1, "only in a is `nth` a constant, as an index of registers must be");
    int nth = 0;
    for_groups<Kind>(factor, tile, [&](int index, const LoraFactor::Group& group) {
      body(index, group,
           nth < Early ? early[Early > 1 ? at_most(nth, Early - 1) : 0]
                       : LoraFragments::read<T, Kind>(factor.values, group, tile));
      ++nth;
    });
  }
};

// The dropout masks of a's groups on a strip. Each row's key is hashed once, into shared memory.
class StripMasks {
 public:
  // A barrier must follow.
  template <typename T>
  __device__ static void prepare(const Strip<T>& strip, const LoraFactor& a) {
    for_groups<Factor::A>(a, {}, [&](int index, const LoraFactor::Group& group) {
      if (group.mask.probability == 0 || warp_in_block() != index || place_in_quad() >= 2) return;
      key(index, place_in_quad()) = group.mask.row_key(strip.token(place_in_quad()));
    });
  }

  __device__ static TwoRows<PackMask> of(int index, const DropoutMask& mask, const StripTile& tile) {
    return {PackMask(mask, key(index, 0), tile.column), PackMask(mask, key(index, 1), tile.column)};
  }

 private:
  __device__ static uint64_t& key(int index, int half) {
    __shared__ uint64_t keys[LoraFactor::kMostGroups][kStripRows];
    return keys[index][(half * 8) + quad()];
  }
};

// Reads a matmul's result tile by tile, and applies the row scales and LoRA's term.
template <typename T, Factor Kind, int Early = 1>
class StripReader {
 public:
  using Factors = FactorTile<T, Kind, Early>;

  // All the block's threads must construct the reader. One warp stages each group's left factor.
  __device__ StripReader(const Strip<T>& strip, const Unfinished& result) : strip_(strip), result_(result) {
    if (result.row_scales != nullptr) scales_ = {result.row_scales[strip.token(0)], result.row_scales[strip.token(1)]};
    if (result.right.count == 0) return;
    for_groups<Factor::A>(result.right, {}, [&](int index, const LoraFactor::Group& group) {
      if (warp_in_block() != LoraFactor::kMostGroups + index) return;
      const int rank = LoraFragments::first_rank(group);
      const Words<2> upper = LoraFragments::read_ranks(strip.at(result.left, 0, rank), group);
      const Words<2> lower = LoraFragments::read_ranks(strip.at(result.left, 1, rank), group);
      left(index) = {upper, lower};
    });
    if constexpr (Kind == Factor::A) StripMasks::prepare(strip, result.right);
    __syncthreads();
  }

  __device__ Factors fetch(const StripTile& tile) const { return {result_.right, tile}; }

  __device__ TileValues finish(const StripTile& tile, const TileBits<T>& bits, const Factors& factors) const {
    TileValues values = strip_.floats(bits);
    for_elements([&](int half, int i) { values[half][i] *= scales_[half]; });
    factors.for_each(result_.right, tile, [&](int index, const LoraFactor::Group& group, LoraFragments right) {
      if constexpr (Kind == Factor::A) right.transpose();
      const Pack<Words<2>, 2> ranks = left(index);
      TileTerm term = {};
      right.add_term<T>(ranks[0], ranks[1], term);
      if (Kind == Factor::A && group.mask.probability > 0) {
        add_kept(term, StripMasks::of(index, group.mask, tile), __fdividef(1, 1 - group.mask.probability), values);
      } else {
        add_kept(term, {}, 1, values);
      }
    });
    return values;
  }

  // As above, and also rounds the tile and writes it back.
  __device__ TileBits<T> finish_in_place(const StripTile& tile, const TileBits<T>& bits, const Factors& factors) const {
    if (result_.finished.data == nullptr) return bits;
    const auto finished = strip_.round(tile, finish(tile, bits, factors));
    strip_.write(result_.finished, tile, finished);
    return finished;
  }

 private:
  __device__ static Pack<Words<2>, 2>& left(int index) {
    __shared__ Pack<Words<2>, 2> fragments[LoraFactor::kMostGroups][kWarp];
    return fragments[index][threadIdx.x % kWarp];
  }

  const Strip<T>& strip_;
  const Unfinished& result_;
  TwoRows<float> scales_ = {1, 1};
};

// Writes a strip's result tile by tile, and finally the result's product with the factor and its FP8 copy. Both are
// computed from the rounded values, and so equal what separate kernels would give.
template <typename T, Factor Kind, int Early = 0>
class StripWriter {
 public:
  using Factors = FactorTile<T, Kind, Early>;

  // All the block's threads must construct the writer.
  __device__ StripWriter(const Strip<T>& strip, const FusedResult& result) : strip_(strip), result_(result) {
    if (Kind == Factor::B || result.right.count == 0 || result.right.groups[0].mask.probability == 0) return;
    StripMasks::prepare(strip, result.right);
    __syncthreads();
  }

  __device__ Factors fetch(const StripTile& tile) const { return {result_.right, tile}; }

  __device__ void write(const StripTile& tile, const TileBits<T>& bits, const Factors& factors) {
    strip_.write(result_.values, tile, bits);
    if (result_.fp8.data != nullptr) {
      const TileValues stored = strip_.floats(bits);
      for_elements([&](int half, int i) { largest_[half] = fmaxf(largest_[half], fabsf(stored[half][i])); });
    }
    factors.for_each(result_.right, tile, [&](int index, const LoraFactor::Group& group, LoraFragments right) {
      if constexpr (Kind == Factor::B) right.transpose();
      const bool drops = Kind == Factor::A && group.mask.probability > 0;  // kept values are scaled once, in the sums
      right.add_product(drops ? drop(StripMasks::of(index, group.mask, tile), bits) : bits, sums_[index]);
    });
  }

  // All the block's threads must call this function.
  __device__ void finish() const {
    if (result_.right.count > 0) write_product();
    if (result_.fp8.data != nullptr) write_fp8();
  }

 private:
  // Calls body(row, token) for this warp's share of the strip's rows.
  template <typename Body>
  __device__ void for_rows_of_warp(Body body) const {
    for (auto row = static_cast<int>(threadIdx.x / kWarp); row < kStripRows; row += kStripWarps) {
      if (const int64_t token = strip_.first_token() + row; token < result_.values.rows) body(row, token);
    }
  }

  // Adds up the warps' sums, in a fixed order.
  __device__ void write_product() const {
    __shared__ Floats<4> of_warp[kStripWarps][kStripRows][kGroupRanks / 4];
    const auto lane = static_cast<int>(threadIdx.x % kWarp);
    for_rows_of_warp([&](int /*row*/, int64_t token) {
      for (int rank = lane; rank < result_.product.columns; rank += kWarp)
        row_of<T>(result_.product, token)[rank] = static_cast<T>(0.0F);
    });
    for_groups<Factor::A>(result_.right, {}, [&](int index, const LoraFactor::Group& group) {
      const auto& [first, second] = sums_[index];
      __syncthreads();
      of_warp[threadIdx.x / kWarp][quad()][place_in_quad()] = {first[0], first[1], second[0], second[1]};
      of_warp[threadIdx.x / kWarp][quad() + 8][place_in_quad()] = {first[2], first[3], second[2], second[3]};
      __syncthreads();
      if (lane >= group.lora_ranks) return;
      for_rows_of_warp([&](int row, int64_t token) {
        float sum = 0;
        for (const auto& rows : of_warp) sum += rows[row][lane / 4][lane % 4];
        row_of<T>(result_.product, token)[group.first_lora_rank + lane] = static_cast<T>(sum * group.mask.scale());
      });
    });
  }

  __device__ void write_fp8() const {
    const float* largest = Strip<T>::template reduce_rows<Max>(largest_);
    for_rows_of_warp([&](int row, int64_t token) { write_fp8(token, largest[row]); });
  }

  // Starts at the row's end, which was written last and so is most likely to be cached.
  __device__ void write_fp8(int64_t token, float largest) const {
    constexpr int kInFlight = 8;
    constexpr int kStride = kWarp * kPack;
    const Matrix& values = result_.values;
    if (threadIdx.x % kWarp == 0) result_.fp8.scales[token] = largest / kLargestFp8;
    const float factor = kLargestFp8 / largest;
    const T* source = row_of<T>(values, token);
    Fp8* target = static_cast<Fp8*>(result_.fp8.data) + (token * values.columns);
    for (auto last = static_cast<int>(values.columns - kPack - (threadIdx.x % kWarp * kPack)); last >= 0;
         last -= kInFlight * kStride) {
      PackBits<T> packs[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (last >= i * kStride) packs[i] = read_once<PackBits<T>>(source + last - (i * kStride));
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
