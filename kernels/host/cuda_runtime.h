#pragma once

#include <math.h>  // NOLINT(modernize-deprecated-headers): CUDA's functions are global

#include <array>
#include <bit>
#include <cstdint>
#include <functional>

// The part of CUDA that the kernels use, for the host: blocks run in turn, and each thread is a fiber.
// The kernels can then be checked against their reference implementations, under the sanitizers, with no GPU.
// NOLINTBEGIN(bugprone-reserved-identifier)

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)

struct CUstream_st;

struct dim3 {
  unsigned x = 1;
  unsigned y = 1;
  dim3() = default;
  explicit dim3(unsigned across, unsigned down = 1) : x(across), y(down) {}
};

extern dim3 gridDim, blockDim, blockIdx, threadIdx;

void __syncthreads();
void __syncwarp();
float __shfl_xor_sync(unsigned mask, float value, int distance);

// The basis of warp-wide instructions: every thread of a warp offers a value, and gets all the offers, by lane.
using Offer = std::array<float, 12>;
const Offer* exchange_in_warp(const Offer& own);

#define __expf expf
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline uint32_t __vcmpgeu2(uint32_t a, uint32_t b) {
  return ((a & 0xFFFFU) >= (b & 0xFFFFU) ? 0xFFFFU : 0) | (a >> 16U >= b >> 16U ? 0xFFFF0000U : 0);
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
inline const char* cudaGetErrorString(cudaError_t /*status*/) { return "invalid configuration"; }

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes = 0;
  CUstream_st* stream = nullptr;
};

// The host claims to be an H100, so that every kernel can be reached.
enum cudaDeviceAttr { cudaDevAttrComputeCapabilityMajor };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
inline cudaError_t host_get_device(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t host_get_attribute(int* value, cudaDeviceAttr /*attribute*/, int /*device*/) {
  return *value = 9, cudaSuccess;
}
#define cudaGetDevice host_get_device
#define cudaDeviceGetAttribute host_get_attribute
template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel /*kernel*/, cudaFuncAttribute /*attribute*/, int /*value*/) {
  return cudaSuccess;
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

template <typename Kernel, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel, Arguments... arguments) {
  return run_grid(*config, [&] { kernel(arguments...); });
}

// NOLINTEND(bugprone-reserved-identifier)
