#include "kernels/common/codes.cuh"
#include "kernels/common/fp8.cuh"

namespace finetune::kernels {
namespace {

constexpr int kDequantiseThreads = 128;
constexpr int kPacksInFlight = 4;  // read before the first is written, to hide the reads' latency

// The transposing kernel gives a thread 16 rows of 8 weights, and a block 16 x 8 threads.
constexpr int kThreadRows = 16;
constexpr int kThreadsAcross = 8;
constexpr int kThreadsDown = kDequantiseThreads / kThreadsAcross;

template <typename T, int N>
__global__ void dequantise_kernel(FourBitWeight weight, float factor, Matrix out) {
  const float* values = share_values(weight.codebook);
  const uint64_t row_start = blockIdx.x * static_cast<uint64_t>(out.columns);
  const auto column_of = [](int pack) {
    return ((((blockIdx.y * kPacksInFlight) + pack) * blockDim.x) + threadIdx.x) * N;
  };

  uint32_t codes[kPacksInFlight] = {};
  float scales[kPacksInFlight] = {};
#pragma unroll
  for (int pack = 0; pack < kPacksInFlight; ++pack) {
    if (column_of(pack) >= out.columns) continue;
    codes[pack] = load_codes<N>(weight.codes, row_start + column_of(pack));
    scales[pack] = scale_of(weight.scales, row_start + column_of(pack)) * factor;
  }
#pragma unroll
  for (int pack = 0; pack < kPacksInFlight; ++pack) {
    if (column_of(pack) >= out.columns) continue;
    Floats<N> result;
    for (int i = 0; i < N; ++i) result[i] = values[code_at(codes[pack], i)] * scales[pack];
    store(row_of<T>(out, blockIdx.x) + column_of(pack), result);
  }
}

// The transpose happens in registers. A warp reads and writes whole 32-byte sectors.
__global__ void dequantise_transposed_kernel(FourBitWeight weight, float factor, Matrix out) {
  const float* values = share_values(weight.codebook);
  const int64_t first_row =
      ((static_cast<int64_t>(blockIdx.x) * kThreadsDown) + (threadIdx.x / kThreadsAcross)) * kThreadRows;
  const int64_t first_column =
      ((static_cast<int64_t>(blockIdx.y) * kThreadsAcross) + (threadIdx.x % kThreadsAcross)) * kPack;
  if (first_row >= out.columns || first_column >= out.rows) return;

  uint32_t codes[kThreadRows];
  float scales[kThreadRows];
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) {
    const uint64_t index = ((first_row + row) * out.rows) + first_column;
    codes[row] = load_codes<kPack>(weight.codes, index);
    scales[row] = scale_of(weight.scales, index) * factor;
  }
#pragma unroll
  for (int column = 0; column < kPack; ++column) {
    Floats<kThreadRows> result;
    for (int row = 0; row < kThreadRows; ++row) result[row] = values[code_at(codes[row], column)] * scales[row];
    store(row_of<Fp8>(out, first_column + column) + first_row, result);
  }
}

}  // namespace

void dequantise_four_bit(const FourBitWeight& weight, float factor, const Matrix& out, Stream stream) {
  const auto run = [&]<typename T, int N>() {
    const int threads = threads_for(ceil_div(out.columns / N, kPacksInFlight), kDequantiseThreads);
    launch<dequantise_kernel<T, N>>({out.rows, ceil_div(ceil_div(out.columns / N, kPacksInFlight), threads)}, threads,
                                    stream, weight, factor, out);
  };
  if (out.dtype == DType::Fp8) {
    run.operator()<Fp8, kPack>();
  } else {
    dispatch(out.dtype, packable({out}), run);
  }
}

void dequantise_four_bit_transposed(const FourBitWeight& weight, float factor, const Matrix& out, Stream stream) {
  const Grid grid{ceil_div(out.columns / kThreadRows, kThreadsDown), ceil_div(out.rows / kPack, kThreadsAcross)};
  launch<dequantise_transposed_kernel>(grid, kDequantiseThreads, stream, weight, factor, out);
}

}  // namespace finetune::kernels
