#include "kernels/common/reduce.cuh"
#include "kernels/common/tile.cuh"
#include "kernels/common/unpack.cuh"
#include "kernels/four_bit.h"

// The format is an argument and not a template's parameter. All threads take the same branch, which costs little beside
// the memory that they move.
namespace finetune::kernels {
namespace {

constexpr int kPackedWarps = 4;

// A thread has one run.
template <typename T>
__global__ void dequantise_packed_kernel(PackedWeight weight, int64_t first_row, Matrix out) {
  const auto column = static_cast<int>((blockIdx.y * blockDim.x) + threadIdx.x) * kPackedRun;
  if (column >= out.columns) return;
  UnpackedRun values;
  unpack(weight, static_cast<int>(first_row + blockIdx.x), column, values);
#pragma unroll
  for (int pack = 0; pack < kPackedRun / kPack; ++pack)
    write_pack<T>(out, blockIdx.x, column + (pack * kPack), values[pack]);
}

// A warp reads along one row of the weight, and keeps a sum for each token. Rows past the end repeat the last, and
// are not stored.
template <typename T, int Tokens>
__global__ void packed_matmul_kernel(Matrix x, PackedWeight weight, Matrix y) {
  const auto lane = static_cast<int>(threadIdx.x % kWarp);
  const auto row = static_cast<int>((blockIdx.x * kPackedWarps) + (threadIdx.x / kWarp));
  const int64_t first_token = static_cast<int64_t>(blockIdx.y) * Tokens;
  float sums[Tokens] = {};
#pragma unroll 1
  for (int column = lane * kPackedRun; column < x.columns; column += kWarp * kPackedRun) {
    UnpackedRun values;
    unpack(weight, at_most(row, static_cast<int>(y.columns) - 1), column, values);
#pragma unroll
    for (int each = 0; each < Tokens * kPackedRun / kPack; ++each) {
      const Floats<kPack> input = read_pack<T>(x, first_token + (each / 2), column + (each % 2 * kPack)).floats();
      for (int i = 0; i < kPack; ++i) sums[each / 2] += values[each % 2][i] * input[i];
    }
  }
#pragma unroll
  for (int token = 0; token < Tokens; ++token) {
    const float sum = warp_reduce<Sum>(sums[token]);
    if (lane == token && row < y.columns && first_token + token < y.rows)
      row_of<T>(y, first_token + token)[row] = static_cast<T>(sum);
  }
}

}  // namespace

void dequantise_packed(const PackedWeight& weight, int64_t first_row, const Matrix& out, Stream stream) {
  const int64_t runs = out.columns / kPackedRun;
  const int threads = threads_for(runs, kPackedWarps * kWarp);
  dispatch(out.dtype, [&]<typename T>() {
    launch<dequantise_packed_kernel<T>>({out.rows, ceil_div(runs, threads)}, threads, stream, weight, first_row, out);
  });
}

void packed_matmul(const Matrix& x, const PackedWeight& weight, const Matrix& y, Stream stream) {
  const Grid grid{ceil_div(y.columns, kPackedWarps), ceil_div(x.rows, kFusedTokens)};
  dispatch(x.dtype, [&]<typename T>() {
    if (x.rows == 1) return launch<packed_matmul_kernel<T, 1>>(grid, kPackedWarps * kWarp, stream, x, weight, y);
    launch<packed_matmul_kernel<T, kFusedTokens>>(grid, kPackedWarps * kWarp, stream, x, weight, y);
  });
}

}  // namespace finetune::kernels
