#include "kernels/common/reduce.cuh"
#include "kernels/four_bit.h"

namespace finetune::kernels {
namespace {

constexpr int kQuantizeThreads = 256;

// One warp per block of weights, and one thread per byte of codes.
template <typename T>
__global__ void quantize_four_bit_kernel(const T* weight, int64_t count, Codebook codebook, uint8_t* codes,
                                         float* absmax) {
  static_assert(kBlockSize == 2 * kWarp);
  const int64_t index = 2 * ((static_cast<int64_t>(blockIdx.x) * blockDim.x) + threadIdx.x);
  const float even = index < count ? static_cast<float>(weight[index]) : 0;
  const float odd = index + 1 < count ? static_cast<float>(weight[index + 1]) : 0;
  const float largest = warp_reduce<Max>(fmaxf(magnitude(even), magnitude(odd)));
  if (index >= count) return;
  if (index % kBlockSize == 0) absmax[index / kBlockSize] = largest;
  const float reciprocal = 1 / fmaxf(largest, 1e-38F);
  codes[index / 2] = (codebook.encode(even * reciprocal) << 4U) | codebook.encode(odd * reciprocal);
}

__global__ void quantize_scales_kernel(const float* absmax, int64_t count, const float* offset, const float* levels,
                                       uint8_t* quantised, float* group_absmax) {
  const int64_t index = (static_cast<int64_t>(blockIdx.x) * kScaleGroup) + threadIdx.x;
  const float centred = index < count ? absmax[index] - *offset : 0;
  const float largest = block_reduce<Max>(fabsf(centred));
  if (threadIdx.x == 0) group_absmax[blockIdx.x] = largest;
  if (index >= count) return;

  const float x = centred * (1 / fmaxf(largest, 1e-38F));
  int level = 0;
  for (int step = kScaleLevels / 2; step > 0; step /= 2) {
    if (x > (levels[level + step - 1] + levels[level + step]) / 2) level += step;
  }
  quantised[index] = static_cast<uint8_t>(level);
}

}  // namespace

void quantize_four_bit(const Matrix& weight, const Codebook& codebook, uint8_t* codes, float* absmax, Stream stream) {
  const int64_t count = weight.rows * weight.columns;
  dispatch(weight.dtype, [&]<typename T>() {
    launch<quantize_four_bit_kernel<T>>({ceil_div(ceil_div(count, 2), kQuantizeThreads)}, kQuantizeThreads, stream,
                                        static_cast<const T*>(weight.data), count, codebook, codes, absmax);
  });
}

void quantize_scales(const float* absmax, int64_t count, const float* offset, const float* levels, uint8_t* quantised,
                     float* group_absmax, Stream stream) {
  launch<quantize_scales_kernel>({ceil_div(count, kScaleGroup)}, kScaleGroup, stream, absmax, count, offset, levels,
                                 quantised, group_absmax);
}

}  // namespace finetune::kernels
