// Kernel launches. All are checked against the card's limits and counted. The project's own kernels then run from their
// host build; LibTorch's get their results in aten.cpp.
#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>

#include "simulator.h"

namespace simulated {
namespace {

struct Kernel {
  const char* mangled = "";
  size_t shared_bytes = 48 << 10;  // that a launch may ask for
  std::string name;                // demangled at the first launch
};

// By the address of the host's stub.
std::unordered_map<const void*, Kernel>& kernels() {
  static auto& all = *new std::unordered_map<const void*, Kernel>;
  return all;
}

// What <<<...>>> leaves for the stub. An argument of one launch may make another.
std::vector<cudaLaunchConfig_t>& pending_configurations() {
  static auto& stack = *new std::vector<cudaLaunchConfig_t>;
  return stack;
}

bool within_limits(dim3 grid, dim3 block) {
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  return std::min({grid.x, grid.y, grid.z}) > 0 && grid.x <= INT32_MAX && std::max(grid.y, grid.z) <= 65535 &&
         threads > 0 && threads <= 1024 && block.z <= 64;
}

// The optimizer's kernel ends a training step.
void after_step() {
  count("updates");
  log_event("update");
  if (has_fault(fmt::format("illegal-access-{}", counted("updates")))) kill_context();
}

// A kernel that is named as a fault leaves out its last block, or after "slow-" takes a thousand times as long.
void launch_own(const std::string& name, dim3 grid, dim3 block, void** arguments, cudaStream_t stream) {
  const auto names = [&](const std::string& kernel) { return name.find("::" + kernel) != std::string::npos; };
  if (std::ranges::any_of(settings().faults, names)) --grid.x;
  HostLaunch host = bind_host_kernel(name, {grid.x, grid.y, block.x}, arguments);
  count("own_launches");
  if (names("fused_")) count("fused_launches");
  if (names("four_bit_projection_kernel")) count("projection_launches");
  count_matrix_bytes(stream, host.matrix_bytes);
  const auto slows = [&](const std::string& fault) { return fault.starts_with("slow-") && names(fault.substr(5)); };
  launch(stream, std::move(host.run), std::ranges::any_of(settings().faults, slows) ? 5000 : 5);
  if (names("step_kernel")) after_step();
}

}  // namespace
}  // namespace simulated

using namespace simulated;

cudaError_t cudaLaunchKernel(const void* func, dim3 gridDim, dim3 blockDim, void** args, size_t sharedMem,
                             cudaStream_t stream) {
  if (context_status() != cudaSuccess) return context_status();
  const auto held = lock();
  Kernel& kernel = kernels()[func];
  if (kernel.name.empty()) kernel.name = demangle(kernel.mangled);
  if (!within_limits(gridDim, blockDim) || sharedMem > kernel.shared_bytes) {
    return fail(cudaErrorInvalidConfiguration, fmt::format("{} x {} blocks of {} threads, with {} shared bytes: {}",
                                                           gridDim.x, gridDim.y, blockDim.x, sharedMem, kernel.name));
  }
  if (kernel.name.find("finetune::kernels") != std::string::npos) {
    launch_own(kernel.name, gridDim, blockDim, args, stream);
  } else {
    launch(stream, {});
  }
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* func, void** args) {
  return cudaLaunchKernel(func, config->gridDim, config->blockDim, args, config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaFuncSetAttribute(const void* func, cudaFuncAttribute attr, int value) {
  if (attr != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  const auto held = lock();
  Kernel& kernel = kernels()[func];
  if (static_cast<size_t>(value) > settings().card.shared_bytes) {
    return fail(cudaErrorInvalidValue, fmt::format("{} shared bytes for {}", value, demangle(kernel.mangled)));
  }
  kernel.shared_bytes = value;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attr, const void* /*func*/) {
  const int capability = settings().card.capability;
  *attr = {};
  attr->maxThreadsPerBlock = 1024;
  attr->numRegs = 32;
  attr->binaryVersion = attr->ptxVersion = capability == 89 ? 86 : capability;  // LibTorch's wheel has no sm_89
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* numBlocks, const void* /*func*/,
                                                                   int /*blockSize*/, size_t /*dynamicSMemSize*/,
                                                                   unsigned /*flags*/) {
  *numBlocks = 2;
  return cudaSuccess;
}

// What nvcc's generated code calls (crt/host_runtime.h). Arguments that are not read are left out.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

void** __cudaRegisterFatBinary() {
  static void* module = nullptr;
  return &module;
}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}
char __cudaInitModule() { return 0; }

void __cudaRegisterFunction(void** /*module*/, const char* stub, char* /*function*/, const char* name) {
  const auto held = lock();
  kernels()[stub].mangled = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pending_configurations().push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  const cudaLaunchConfig_t config = pending_configurations().back();
  pending_configurations().pop_back();
  std::tie(*grid, *block, *shared_bytes, *stream) =
      std::tuple(config.gridDim, config.blockDim, config.dynamicSmemBytes, config.stream);
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

// LibTorch compiles a few rare kernels at run time, and launches those through the driver.
int cuModuleLoadData(void*** module) {
  *module = __cudaRegisterFatBinary();
  return 0;
}
int cuModuleGetFunction(void*** function) { return cuModuleLoadData(function); }
int cuLaunchKernel() {
  count("launches");
  return 0;
}
}
// NOLINTEND(bugprone-reserved-identifier)
