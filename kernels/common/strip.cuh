#pragma once

#include "kernels/common/pack_bits.cuh"
#include "kernels/common/ptx.cuh"
#include "kernels/common/reduce.cuh"

// A *strip* is the 16 whole rows of a matrix that one block processes. Its warps take *tiles* of four packs in turn.
//
// A thread holds one pack from each of two rows: its quad's row, and the row 8 below. Each pack moves in one 16-byte
// access, and the tensor cores read the same registers, bypassing shared memory: a pack's four pairs count as the
// thread's share of four 8 x 8 matrices. This layout permutes the columns, which leaves a matmul unchanged if the other
// factor is permuted in the same way.
namespace finetune::kernels {

constexpr int kStripRows = 16;
constexpr int kStripWarps = 16;
constexpr int kStripThreads = kStripWarps * kWarp;

struct StripTile {
  int column;   // where this thread's pack starts
  int partner;  // where the pack of the threads at place quad() / 2 starts: see LoraFragments
  int first;    // all four packs lie from here to `end`
  int end;
  bool exists;  // a pack past the row's end repeats the last pack, and is ignored

  __device__ StripTile shifted(int by) const { return {column + by, partner + by, first + by, end + by, exists}; }
};

// The offset has 32 bits, which halves the instructions and the registers that an address takes.
template <typename T>
__device__ T* element_at(T* first_row, int64_t stride, int row, int column) {
  return first_row + ((static_cast<uint32_t>(stride) * row) + column);
}

// One value for each of a thread's two rows.
template <typename Value>
struct TwoRows {
  Value rows[2];

  __device__ Value& operator[](int half) { return rows[half]; }
  __device__ const Value& operator[](int half) const { return rows[half]; }
};

using TileValues = TwoRows<Floats<kPack>>;
template <typename T>
using TileBits = TwoRows<PackBits<T>>;

// A tile is read one iteration ahead to hide latency, unless the extra tile would not fit in a thread's registers.
enum class Reading { Ahead, InTurn };

template <typename T>
class Strip {
 public:
  using Bits = TileBits<T>;

  __device__ explicit Strip(int64_t tokens)
      : rows_(static_cast<int>(at_most<int64_t>(tokens - first_token(), kStripRows))) {}

  __device__ static int64_t first_token() { return int64_t{blockIdx.x} * kStripRows; }
  // Rows past the end repeat the last, and are not stored. No row's result depends on another's.
  __device__ int row(int half) const { return at_most((half * 8) + quad(), rows_ - 1); }
  __device__ int64_t token(int half) const { return first_token() + row(half); }
  __device__ T* at(const Matrix& matrix, int half, int column) const {
    return element_at(row_of<T>(matrix, first_token()), matrix.stride, row(half), column);
  }

  // Calls body(tile, read(tile)) for this warp's tiles. column_of(pack) must ascend.
  template <Reading When = Reading::Ahead, typename ColumnOf, typename Read, typename Body>
  __device__ static void sweep(int packs, ColumnOf column_of, Read read, Body body) {
    constexpr int kTurn = kStripWarps * 4;
    const auto tile_at = [&](int first) {
      const auto column = [&](int place) { return column_of(at_most(first + place, packs - 1)); };
      return StripTile{column(place_in_quad()), column(quad() / 2), column(0), column(3) + kPack,
                       first + place_in_quad() < packs};
    };
    int first = static_cast<int>(threadIdx.x / kWarp) * 4;
    decltype(read(StripTile{})) next = {};
    if (When == Reading::Ahead && first < packs) next = read(tile_at(first));
#pragma unroll 1
    for (; first < packs; first += kTurn) {
      const auto current = When == Reading::Ahead ? next : read(tile_at(first));
      if (When == Reading::Ahead && first + kTurn < packs) next = read(tile_at(first + kTurn));
      body(tile_at(first), current);
    }
  }

  template <Reading When = Reading::Ahead, typename Read, typename Body>
  __device__ static void sweep(int64_t columns, Read read, Body body) {
    sweep<When>(
        static_cast<int>(columns / kPack), [](int pack) { return pack * kPack; }, read, body);
  }

  __device__ Bits read(const Matrix& matrix, int column) const {
    return {PackBits<T>::at(at(matrix, 0, column)), PackBits<T>::at(at(matrix, 1, column))};
  }

  // The last read of these values, which frees the L2 cache for data that a later sweep reads again.
  __device__ Bits read_last(const Matrix& matrix, int column) const {
    return {read_once<PackBits<T>>(at(matrix, 0, column)), read_once<PackBits<T>>(at(matrix, 1, column))};
  }

  // An absent matrix is not written.
  __device__ void write(const Matrix& matrix, const StripTile& tile, const Bits& bits) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (matrix.data == nullptr || !tile.exists || (half * 8) + quad() >= rows_) continue;
      *reinterpret_cast<PackBits<T>*>(at(matrix, half, tile.column)) = bits[half];
    }
  }

  // Zeros if the pack does not exist.
  __device__ static Bits round(const StripTile& tile, const TileValues& values) {
    Bits bits;
#pragma unroll
    for (int index = 0; index < kPack; ++index) {
      const int half = index / 4;
      const int pair = index % 4;
      bits[half].words[pair] = tile.exists ? round_to_pair<T>(values[half][2 * pair], values[half][(2 * pair) + 1]) : 0;
    }
    return bits;
  }

  __device__ static TileValues floats(const Bits& bits) { return {bits[0].floats(), bits[1].floats()}; }

  // Reduces each row over the whole block, in a fixed order. Returns all 16 results, in shared memory.
  template <typename Op>
  __device__ static const float* reduce_rows(TwoRows<float> own) {
    __shared__ float of_warp[kStripWarps][kStripRows];
    __shared__ float of_row[kStripRows];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      for (int distance = 1; distance < 4; distance *= 2) {
        own[half] = Op::combine(own[half], __shfl_xor_sync(0xFFFFFFFFU, own[half], distance));
      }
      if (place_in_quad() == 0) of_warp[threadIdx.x / kWarp][(half * 8) + quad()] = own[half];
    }
    __syncthreads();
    if (threadIdx.x < kStripRows) {
      float result = Op::kIdentity;
      for (const auto& rows : of_warp) result = Op::combine(result, rows[threadIdx.x]);
      of_row[threadIdx.x] = result;
    }
    __syncthreads();
    return of_row;
  }

  // As above, but returns the results for this thread's two rows.
  __device__ static TwoRows<float> sum_rows(const TwoRows<float>& own) {
    const float* sums = reduce_rows<Sum>(own);
    return {sums[quad()], sums[quad() + 8]};
  }

 private:
  int rows_;
};

// Calls body(half, i) for each of a thread's 16 elements of a tile.
template <typename Body>
__device__ void for_elements(Body body) {
#pragma unroll
  for (int index = 0; index < 2 * kPack; ++index) body(index / kPack, index % kPack);
}

}  // namespace finetune::kernels
