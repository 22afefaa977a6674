#pragma once

#include "kernels/common/launch.cuh"

// Reductions in a fixed order. Every thread must take part, and every thread gets the result.
namespace finetune::kernels {

struct Sum {
  static constexpr float kIdentity = 0;
  __device__ static float combine(float a, float b) { return a + b; }
};

struct Max {
  static constexpr float kIdentity = -3.402823466e38F;
  __device__ static float combine(float a, float b) { return fmaxf(a, b); }
};

// NaN counts as infinite, so that a maximum cannot hide it.
__device__ inline float magnitude(float x) { return isnan(x) ? INFINITY : fabsf(x); }

template <typename Op>
__device__ float warp_reduce(float value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = Op::combine(value, __shfl_xor_sync(0xFFFFFFFFU, value, distance));
  }
  return value;
}

template <typename Op>
__device__ float block_reduce(float value) {
  __shared__ float of_warp[kWarp];
  const unsigned lane = threadIdx.x % kWarp;
  value = warp_reduce<Op>(value);
  __syncthreads();  // an earlier reduction may still be reading
  if (lane == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return warp_reduce<Op>(lane < blockDim.x / kWarp ? of_warp[lane] : Op::kIdentity);
}

}  // namespace finetune::kernels
