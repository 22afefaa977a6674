#pragma once

#include "kernels/common/expert_runs.cuh"
#include "kernels/common/ptx.cuh"

// What the grouped matmul's kernels share. A block computes one tile of the result, for slots of one expert.
namespace finetune::kernels {

// A block's tile of the result, the terms that it adds in one step, and each warp's part of the tile.
template <int Rows, int Columns, int Depth, int WarpRows, int WarpColumns>
struct Tiling {
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kDepth = Depth;
  static constexpr int kDown = WarpRows / kTile;
  static constexpr int kAcross = WarpColumns / kTile;
  static constexpr int kThreads = Rows / WarpRows * (Columns / WarpColumns) * kWarp;

  using Sums = float[kDown][2 * kAcross][4];  // of a thread, as add_mma lays them out

  // Expert e's tiles are numbered from offsets[e] / Rows + e. That leaves every expert enough numbers, and needs no
  // table. A block whose number is a spare one does nothing.
  static Grid grid(const GroupedMatmul& matmul) {
    return {ceil_div(matmul.out.columns, Columns), (matmul.sorted.count / Rows) + matmul.sorted.experts};
  }
  __device__ static int first_column() { return static_cast<int>(blockIdx.x) * Columns; }
  __device__ static int warp_row() { return warp_in_block() % (Rows / WarpRows) * WarpRows; }
  __device__ static int warp_column() { return warp_in_block() / (Rows / WarpRows) * WarpColumns; }
};

// How a block's threads divide a staged matrix into pieces of `Width` values. A thread has one piece in each round.
template <int Rows, int Columns, int Width, int Threads>
struct Pieces {
  static constexpr int kAcross = Columns / Width;
  static constexpr int kRounds = static_cast<int>(ceil_div(Rows * kAcross, Threads));

  __device__ static bool is_idle() { return Rows * kAcross < Threads && threadIdx.x >= Rows * kAcross; }
  __device__ static int row(int round) { return ((round * Threads) + static_cast<int>(threadIdx.x)) / kAcross; }
  __device__ static int column() { return static_cast<int>(threadIdx.x % kAcross) * Width; }
};

// A block's expert and slots, in shared memory. All the block's threads make the same calls.
template <typename Size>
struct ExpertTile {
  int expert;
  int first;                   // among the sorted slots
  int count;                   // of the expert's slots from there on
  int32_t slots[Size::kRows];  // by row. Beyond `count` the last repeats, and its results are not stored

  // False if the block's number is a spare one.
  __device__ bool find(const ExpertSlots& sorted) {
    const auto number = static_cast<int>(blockIdx.y);
    for (auto each = static_cast<int>(threadIdx.x); each < sorted.experts; each += Size::kThreads) {
      const int begin = sorted.offsets[each];
      const int end = sorted.offsets[each + 1];
      const int tile = number - (begin / Size::kRows) - each;
      if (tile < 0 || number > (end / Size::kRows) + each) continue;
      expert = each;
      first = begin + (tile * Size::kRows);
      count = end - first;
    }
    __syncthreads();
    return count > 0;
  }

  __device__ void load(const GroupedMatmul& matmul, ExpertTables& tables) {
    static_assert(Size::kRows <= Size::kThreads);
    const int32_t slot = matmul.sorted.slots[first + at_most(static_cast<int>(threadIdx.x), count - 1)];
    tables.fill(matmul, expert);
    if (threadIdx.x < Size::kRows) slots[threadIdx.x] = slot;
    __syncthreads();
  }

  // The tile's row of an input, which has a row for each slot or for each token.
  template <typename T>
  __device__ const T* input_row(const ExpertSlots& sorted, const Matrix& x, int row) const {
    return row_of<T>(x, slots[row] / (sorted.count / static_cast<int>(x.rows)));
  }

  // Adds the bias, and stores the tile. `staged` turns the threads' pairs of neighbouring sums into packs.
  template <typename T>
  __device__ void write(const GroupedMatmul& matmul, const Size::Sums& sums,
                        Staged<T, Size::kRows, Size::kColumns>& staged) const {
    const auto columns = static_cast<int>(matmul.out.columns);
#pragma unroll
    for (int strip = 0; strip < 2 * Size::kDown; ++strip) {
      const int row = Size::warp_row() + (strip * 8) + quad();
      const float bias_weight = matmul.bias_weights != nullptr ? matmul.bias_weights[slots[row]] : 1;
#pragma unroll
      for (int across = 0; across < 2 * Size::kAcross; ++across) {
        const int column = Size::warp_column() + (across * 8) + (2 * place_in_quad());
        Floats<2> values = {sums[strip / 2][across][strip % 2 * 2], sums[strip / 2][across][(strip % 2 * 2) + 1]};
        for (int i = 0; i < 2 && matmul.bias != nullptr; ++i)
          values[i] +=
              bias_weight * matmul.bias[(expert * columns) + at_most(Size::first_column() + column + i, columns - 1)];
        store(staged.at(row, column), values);
      }
    }
    __syncthreads();
    using OfResult = Pieces<Size::kRows, Size::kColumns, kPack, Size::kThreads>;
#pragma unroll 4
    for (int round = 0; round < OfResult::kRounds; ++round) {
      const int row = OfResult::row(round);
      if (row >= at_most(count, Size::kRows)) break;
      write_pack<T>(matmul.out, slots[row], Size::first_column() + OfResult::column(),
                    kernels::load<kPack>(staged.at(row, OfResult::column())));
    }
  }
};

// On an H100, for rows of whole steps. False, with nothing done, on any other card or for other matmuls.
bool try_grouped_matmul_on_hopper(const GroupedMatmul& matmul, Stream stream);

}  // namespace finetune::kernels
