#include "kernels/common/pack.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/eight_bit.h"

namespace finetune::kernels {
namespace {

template <typename T>
__global__ void quantize_eight_bit_kernel(Matrix weight, int8_t* codes, float* scales) {
  const T* row = row_of<T>(weight, blockIdx.x);
  const auto value_at = [&](int column) { return static_cast<float>(static_cast<__half>(load<1>(row + column)[0])); };
  float largest = 0;
  for_packs<1>(weight.columns, [&](int column) { largest = fmaxf(largest, magnitude(value_at(column))); });
  largest = block_reduce<Max>(largest);
  if (threadIdx.x == 0) scales[blockIdx.x] = largest;

  const float factor = kLargestInt8 / fmaxf(largest, 1e-30F);
  int8_t* target = codes + (blockIdx.x * weight.columns);
  for_packs<1>(weight.columns,
               [&](int column) { target[column] = static_cast<int8_t>(rintf(value_at(column) * factor)); });
}

template <typename T, int N>
__global__ void dequantise_eight_bit_kernel(const int8_t* codes, const float* scales, Matrix out) {
  const float scale = scales[blockIdx.x] / kLargestInt8;
  for_packs<N>(out.columns, [&](int column) {
    Floats<N> values = load<N>(codes + (blockIdx.x * out.columns) + column);
    for (int i = 0; i < N; ++i) values[i] *= scale;
    store(row_of<T>(out, blockIdx.x) + column, values);
  });
}

}  // namespace

void quantize_eight_bit(const Matrix& weight, int8_t* codes, float* scales, Stream stream) {
  dispatch(weight.dtype, [&]<typename T>() {
    launch<quantize_eight_bit_kernel<T>>({weight.rows}, threads_for(weight.columns), stream, weight, codes, scales);
  });
}

void dequantise_eight_bit(const int8_t* codes, const float* scales, const Matrix& out, Stream stream) {
  dispatch(out.dtype, packable({out}), [&]<typename T, int N>() {
    launch<dequantise_eight_bit_kernel<T, N>>({out.rows}, threads_for(out.columns / N), stream, codes, scales, out);
  });
}

}  // namespace finetune::kernels
