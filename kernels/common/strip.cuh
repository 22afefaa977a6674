#pragma once

#include "kernels/common/pack_bits.cuh"
#include "kernels/common/ptx.cuh"
#include "kernels/common/reduce.cuh"

// A *strip* is 16 rows of a matrix, and a *tile* is four packs of each of those rows, which one warp processes.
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
  bool exists;   // a pack past the row's end repeats the last pack, and is ignored
  bool has_any;  // of its packs that exists

  // The tile that starts at pack `first`, of a row's `packs`. column_of(pack) must ascend.
  template <typename ColumnOf>
  __device__ static StripTile at(int first, int packs, ColumnOf column_of) {
    const auto column = [&](int place) { return column_of(at_most(first + place, packs - 1)); };
    return {column(place_in_quad()),         column(quad() / 2), column(0), column(3) + kPack,
            first + place_in_quad() < packs, first < packs};
  }
  __device__ static StripTile at(int first, int packs) {
    return at(first, packs, [](int pack) { return pack * kPack; });
  }

  __device__ StripTile shifted(int by) const {
    return {column + by, partner + by, first + by, end + by, exists, has_any};
  }
};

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

// One tile of each of several matrices.
template <typename T, int Count>
using Reads = Pack<TileBits<T>, Count, alignof(TileBits<T>)>;

// A tile is read one iteration ahead to hide latency, unless the extra tile would not fit in a thread's registers.
enum class Reading { Ahead, InTurn };

template <typename T>
class Strip {
 public:
  using Bits = TileBits<T>;

  __device__ Strip(int first_token, int tokens) : first_token_(first_token), tokens_(tokens) {}
  // The block's own strip.
  __device__ explicit Strip(int64_t tokens)
      : Strip(static_cast<int>(blockIdx.x) * kStripRows, static_cast<int>(tokens)) {}

  __device__ int first_token() const { return first_token_; }
  // Rows past the end repeat the last, and are not stored. No row's result depends on another's.
  __device__ uint32_t token(int half) const { return at_most(first_token_ + (half * 8) + quad(), tokens_ - 1); }
  // One 32-bit multiplication gives the row's offset.
  __device__ T* at(const Matrix& matrix, int half, int column) const {
    const uint64_t bytes = uint64_t{token(half)} * static_cast<uint32_t>(matrix.stride * sizeof(T));
    return reinterpret_cast<T*>(reinterpret_cast<char*>(static_cast<T*>(matrix.data) + column) + bytes);
  }

  // Calls body(tile, read(tile), fetch(tile)) for this warp's tiles. `read` loads what
  // streams from memory, and `fetch` what the cache holds: weights and factors. The body should load nothing, since
  // under load any trip to the cache takes about as long as one to memory.
  template <Reading When = Reading::Ahead, typename ColumnOf, typename Read, typename Fetch, typename Body>
  __device__ static void sweep(int packs, ColumnOf column_of, Read read, Fetch fetch, Body body) {
    constexpr int kTurn = kStripWarps * 4;
    const auto tile_at = [&](int first) { return StripTile::at(first, packs, column_of); };
    int first = static_cast<int>(threadIdx.x / kWarp) * 4;
    decltype(read(StripTile{})) next = {};
    if (When == Reading::Ahead && first < packs) next = read(tile_at(first));
#pragma unroll 1
    for (; first < packs; first += kTurn) {
      const auto current = When == Reading::Ahead ? next : read(tile_at(first));
      const auto fetched = fetch(tile_at(first));
      if (When == Reading::Ahead && first + kTurn < packs) next = read(tile_at(first + kTurn));
      body(tile_at(first), current, fetched);
    }
  }

  template <Reading When = Reading::Ahead, typename Read, typename Fetch, typename Body>
  __device__ static void sweep(int64_t columns, Read read, Fetch fetch, Body body) {
    sweep<When>(
        static_cast<int>(columns / kPack), [](int pack) { return pack * kPack; }, read, fetch, body);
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
      if (matrix.data == nullptr || !tile.exists || first_token_ + (half * 8) + quad() >= tokens_) continue;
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
  int first_token_;
  int tokens_;
};

// Calls body(half, i) for each of a thread's 16 elements of a tile.
template <typename Body>
__device__ void for_elements(Body body) {
#pragma unroll
  for (int index = 0; index < 2 * kPack; ++index) body(index / kPack, index % kPack);
}

}  // namespace finetune::kernels
