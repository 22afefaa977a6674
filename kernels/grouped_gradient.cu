#include "kernels/common/tile.cuh"
#include "kernels/grouped_matmul.h"

// A block has one expert, 64 of the wide matrix's columns and 16 ranks. It goes through all of the expert's slots in
// order, so no two blocks add to the same value.
namespace finetune::kernels {
namespace {

constexpr int kGroupedWarps = 4;
constexpr int kGroupedThreads = kGroupedWarps * kWarp;
constexpr int kGroupedColumns = kGroupedWarps * kTile;
constexpr int kGroupedSlots = 64;  // in one step

// Stages the rows of x that `count` slots use, from `column` on. The remaining rows become zero.
template <typename T, int Columns>
__device__ void gather_slots(const Matrix& x, const int32_t* slots, int count, int slots_to_a_row, int column,
                             Staged<T, kGroupedSlots, Columns>& staged) {
  constexpr int kAcross = Columns / kPack;
  constexpr int kRounds = kGroupedSlots * kAcross / kGroupedThreads;
  const int across = static_cast<int>(threadIdx.x) % kAcross * kPack;
  const auto down = [](int round) { return ((round * kGroupedThreads) + static_cast<int>(threadIdx.x)) / kAcross; };
  PackBits<T> packs[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round)
    packs[round] = read_pack<T>(x, down(round) < count ? slots[down(round)] / slots_to_a_row : x.rows, column + across);
#pragma unroll
  for (int round = 0; round < kRounds; ++round)
    *reinterpret_cast<PackBits<T>*>(staged.at(down(round), across)) = packs[round];
}

template <typename T>
__global__ void __launch_bounds__(kGroupedThreads, 4) grouped_gradient_kernel(GroupedGradient gradient) {
  using Wide = Staged<T, kGroupedSlots, kGroupedColumns>;
  using Thin = Staged<T, kGroupedSlots, kTile>;
  using Sums = Staged<float, kGroupedColumns, kTile>;
  __shared__ Wide wide;
  __shared__ Thin thin;
  __shared__ Sums sums;
  const int columns = static_cast<int>(gradient.wide.columns);
  const int ranks = static_cast<int>(gradient.thin.columns);
  const int groups = static_cast<int>(ceil_div(ranks, kTile));
  const int first_column = static_cast<int>(blockIdx.x) / groups * kGroupedColumns;
  const int first_rank = static_cast<int>(blockIdx.x) % groups * kTile;
  const int warp_column = static_cast<int>(threadIdx.x / kWarp) * kTile;
  const int slots_to_a_row = gradient.sorted.count / static_cast<int>(gradient.wide.rows);
  const int begin = gradient.sorted.offsets[blockIdx.y];
  const int end = gradient.sorted.offsets[blockIdx.y + 1];
  if (begin == end) return;

  Tile<T> tile;
  for (int first = begin; first < end; first += kGroupedSlots) {
    gather_slots(gradient.wide, gradient.sorted.slots + first, end - first, slots_to_a_row, first_column, wide);
    gather_slots(gradient.thin, gradient.sorted.slots + first, end - first, 1, first_rank, thin);
    __syncthreads();
#pragma unroll
    for (int slot = 0; slot < kGroupedSlots; slot += kTile)
      tile.template add_product<true, false>(wide.at(slot, warp_column), Wide::kStride, thin.at(slot, 0),
                                             Thin::kStride);
    __syncthreads();
  }
  tile.store(sums.at(warp_column, 0), Sums::kStride);
  __syncthreads();

  float* out = gradient.out + (static_cast<int64_t>(blockIdx.y) * columns * ranks);
  for (int i = static_cast<int>(threadIdx.x); i < kGroupedColumns * kTile; i += kGroupedThreads) {
    // Neighbouring threads write neighbouring values.
    const int column = first_column + (gradient.transposed ? i % kGroupedColumns : i / kTile);
    const int rank = first_rank + (gradient.transposed ? i / kGroupedColumns : i % kTile);
    if (column >= columns || rank >= ranks) continue;
    out[gradient.transposed ? (rank * columns) + column : (column * ranks) + rank] +=
        gradient.scale * *sums.at(column - first_column, rank - first_rank);
  }
}

}  // namespace

void add_grouped_gradient(const GroupedGradient& gradient, Stream stream) {
  const Grid grid{ceil_div(gradient.wide.columns, kGroupedColumns) * ceil_div(gradient.thin.columns, kTile),
                  gradient.sorted.experts};
  dispatch(gradient.wide.dtype,
           [&]<typename T>() { launch<grouped_gradient_kernel<T>>(grid, kGroupedThreads, stream, gradient); });
}

}  // namespace finetune::kernels
