#include "kernels/common/codes.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/common/reduce.cuh"

// For float32 and odd shapes, which four_bit_projection does not take.
// A warp reads along a few rows of the weight, and keeps a sum in registers for each row and token.
// Rows and tokens past the end repeat the last, and are not stored.
namespace finetune::kernels {
namespace {

constexpr int kMatmulWarps = 4;
constexpr int kRowsPerWarp = 4;  // these rows share each read of x

template <typename T, int N, int Tokens>
__global__ void four_bit_matmul_kernel(Matrix x, FourBitWeight weight, Matrix y) {
  const float* values = share_values(weight.codebook);
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const int64_t first_row = ((static_cast<int64_t>(blockIdx.x) * kMatmulWarps) + (threadIdx.x / kWarp)) * kRowsPerWarp;
  const int64_t first_token = static_cast<int64_t>(blockIdx.y) * Tokens;

  float sums[kRowsPerWarp][Tokens] = {};
#pragma unroll 2
  for (int column = lane * N; column < x.columns; column += kWarp * N) {
    Floats<N> weights[kRowsPerWarp];
#pragma unroll
    for (int row = 0; row < kRowsPerWarp; ++row) {
      const uint64_t index = (at_most(first_row + row, y.columns - 1) * x.columns) + column;
      const uint32_t codes = load_codes<N>(weight.codes, index);
      const float scale = scale_of(weight.scales, index);
      for (int i = 0; i < N; ++i) weights[row][i] = values[code_at(codes, i)] * scale;
    }
#pragma unroll
    for (int token = 0; token < Tokens; ++token) {
      const Floats<N> input = load<N>(row_of<T>(x, at_most(first_token + token, x.rows - 1)) + column);
#pragma unroll
      for (int row = 0; row < kRowsPerWarp; ++row) {
        for (int i = 0; i < N; ++i) sums[row][token] += weights[row][i] * input[i];
      }
    }
  }

#pragma unroll
  for (int entry = 0; entry < kRowsPerWarp * Tokens; ++entry) {
    const int64_t row = first_row + (entry / Tokens);
    const int64_t token = first_token + (entry % Tokens);
    const float sum = warp_reduce<Sum>(sums[entry / Tokens][entry % Tokens]);
    if (lane != entry || row >= y.columns || token >= y.rows) continue;
    row_of<T>(y, token)[row] = static_cast<T>(sum);
  }
}

}  // namespace

void four_bit_matmul(const Matrix& x, const FourBitWeight& weight, const Matrix& y, Stream stream) {
  static_assert(kRowsPerWarp * kFusedTokens <= kWarp);
  dispatch(x.dtype, packable({x}), [&]<typename T, int N>() {
    const Grid grid{ceil_div(y.columns, int64_t{kMatmulWarps} * kRowsPerWarp), ceil_div(x.rows, kFusedTokens)};
    if (x.rows == 1) {
      launch<four_bit_matmul_kernel<T, N, 1>>(grid, kMatmulWarps * kWarp, stream, x, weight, y);
    } else {
      launch<four_bit_matmul_kernel<T, N, kFusedTokens>>(grid, kMatmulWarps * kWarp, stream, x, weight, y);
    }
  });
}

}  // namespace finetune::kernels
