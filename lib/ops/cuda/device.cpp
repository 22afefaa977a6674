#include "ops/device.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/cuda/Sleep.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <nccl.h>
#include <torch/version.h>

#include <cstdlib>

#include "base/log.h"
#include "base/strings.h"

namespace finetune::ops {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;

bool activated = false;
int64_t memory_limit = INT64_MAX;

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw MachineError("CUDA could not {}: {}. Run `finetune doctor` and `nvidia-smi`.", action,
                     cudaGetErrorString(status));
}

std::string version_text(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

std::string explain(cudaError_t status) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "no NVIDIA driver is installed";
  if (status == cudaErrorInsufficientDriver) {
    return fmt::format("the driver supports CUDA {} and this build needs {}; update the driver", version_text(driver),
                       version_text(CUDART_VERSION));
  }
  if (status == cudaErrorNoDevice && std::getenv("CUDA_VISIBLE_DEVICES") != nullptr) {
    return "CUDA_VISIBLE_DEVICES names none that exists";
  }
  return fmt::format("CUDA says \"{}\"", cudaGetErrorString(status));
}

int attribute_of(int gpu, cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, gpu), "describe a GPU");
  return value;
}

cudaDeviceProp properties_of(int gpu) {
  cudaDeviceProp card{};
  check(cudaGetDeviceProperties(&card, gpu), "describe a GPU");
  return card;
}

void open_context(int gpu) {
  const cudaError_t status = cudaSetDevice(gpu);
  const int mode = status == cudaErrorDevicesUnavailable ? attribute_of(gpu, cudaDevAttrComputeMode) : 0;
  if (mode == cudaComputeModeExclusiveProcess) {
    throw MachineError(
        "GPU {} is in exclusive-process mode, and another process has it. Start one rank for each GPU; or stop that "
        "process, which `nvidia-smi` names; or choose another GPU with --gpus.",
        gpu);
  }
  if (mode == cudaComputeModeProhibited) {
    throw MachineError(
        "GPU {} is in prohibited mode, so no process may use it. Choose another with --gpus, or have its "
        "administrator run `nvidia-smi -c DEFAULT`.",
        gpu);
  }
  check(status, "open the GPU");
}

// TF32 keeps 10 bits of each factor: too few for a reference implementation or a float32 run. NVIDIA's containers turn
// TF32 on, and cuBLAS reads its variable when a handle is made.
void forbid_tf32() {
  for (const char* variable : {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE"}) {
    if (environment(variable).value_or("0") == "0") continue;
    log::note("{} does not apply: float32 matmuls stay in float32. For speed, lower trainer.precision.", variable);
    setenv(variable, "0", 1);
  }
  at::globalContext().setAllowTF32CuBLAS(false);
}

}  // namespace

GpuSurvey survey_gpus() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    return {{}, explain(status)};
  }
  GpuSurvey survey;
  for (int index = 0; index < count; ++index) {
    const cudaDeviceProp card = properties_of(index);
    // Under MPS, all processes share its server's context.
    const bool exclusive = attribute_of(index, cudaDevAttrComputeMode) == cudaComputeModeExclusiveProcess &&
                           attribute_of(index, cudaDevAttrMpsEnabled) == 0;
    survey.gpus.push_back(
        {index, card.name, (10 * card.major) + card.minor, static_cast<int64_t>(card.totalGlobalMem), exclusive});
  }
  return survey;
}

std::string describe_build() {
  return fmt::format("CUDA {}, NCCL {}.{}.{}", version_text(CUDART_VERSION), NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH);
}

void activate_gpu(at::Device device) {
  open_context(device.index());
  forbid_tf32();
  at::globalContext().lazyInitDevice(at::kCUDA);
  activated = true;
}

bool holds_gpu() { return activated; }

kernels::Stream current_stream(at::Device device) {
  return device.is_cuda() ? c10::cuda::getCurrentCUDAStream(device.index()).stream() : nullptr;
}

void spin_gpu(double seconds) {
  constexpr double kCyclesPerSecond = 2e9;
  at::cuda::sleep(static_cast<int64_t>(seconds * kCyclesPerSecond));
}

std::string describe_gpu_software() {
  int driver = 0;
  int runtime = 0;
  check(cudaDriverGetVersion(&driver), "name its driver");
  check(cudaRuntimeGetVersion(&runtime), "name its runtime");
  const at::CUDAHooksInterface& hooks = at::detail::getCUDAHooks();
  return fmt::format("driver for CUDA {}, runtime {}, cuBLASLt {}, cuDNN {}, LibTorch {}", version_text(driver),
                     version_text(runtime), cublasLtGetVersion(), hooks.hasCuDNN() ? hooks.versionCuDNN() : 0,
                     TORCH_VERSION);
}

// Every later call returns a fatal error again, whereas reading any other error clears it.
std::string fatal_gpu_error() {
  if (!activated) return "";
  cudaGetLastError();
  size_t free = 0;
  size_t total = 0;
  const cudaError_t status = cudaMemGetInfo(&free, &total);
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

int64_t free_gpu_memory() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "read the free memory");
  return static_cast<int64_t>(free);
}

int64_t peak_gpu_memory(at::Device device) { return allocator::getDeviceStats(device.index()).reserved_bytes[0].peak; }

void release_gpu_memory() { allocator::emptyCache(); }

void reset_gpu_memory(at::Device device) {
  release_gpu_memory();
  memory_limit = INT64_MAX;
  allocator::setMemoryFraction(1, device.index());
  allocator::resetPeakStats(device.index());
}

void limit_gpu_memory(at::Device device, int64_t bytes) {
  const auto total = static_cast<double>(properties_of(device.index()).totalGlobalMem);
  allocator::setMemoryFraction(std::min(static_cast<double>(bytes) / total, 1.0), device.index());
  memory_limit = bytes;
}

bool gpu_memory_was_taken() {
  const int64_t reserved = allocator::getDeviceStats(c10::cuda::current_device()).reserved_bytes[0].current;
  return free_gpu_memory() + reserved < memory_limit;
}

Tensor pinned_bytes(int64_t count) {
  void* data = nullptr;
  if (cudaHostAlloc(&data, std::max<int64_t>(count, 1), cudaHostAllocDefault) != cudaSuccess) {
    throw MachineError("cannot lock {} of host memory. Free some, or raise trainer.memory_limit.", format_bytes(count));
  }
  return at::from_blob(data, {count}, cudaFreeHost, at::kByte);
}

Graphs::Replay Graphs::record(const std::function<void()>& work) {
  // The allocator cannot release memory during a capture, and reuses a block only on the block's original stream.
  static const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
  c10::cuda::device_synchronize();
  release_gpu_memory();
  const auto graph = std::make_shared<at::cuda::CUDAGraph>();
  const c10::cuda::CUDAStreamGuard on_stream(stream);
  // Thread-local, since NCCL's watchdog polls its events meanwhile.
  graph->capture_begin(first_ ? std::static_pointer_cast<at::cuda::CUDAGraph>(first_)->pool() : c10::MempoolId_t{0, 0},
                       cudaStreamCaptureModeThreadLocal);
  work();
  graph->capture_end();
  if (!first_) first_ = graph;
  return [graph] { graph->replay(); };
}

}  // namespace finetune::ops
