#include "telemetry/nvml.h"

#include <dlfcn.h>

#include <array>

namespace finetune {
namespace {

// NVML's structs.
struct NvmlUtilization {
  unsigned gpu, memory;
};
struct NvmlMemory {
  unsigned long long total, free, used;
};

// NVML comes with the driver, so it is loaded at run time. Null if the library is absent or does not start.
void* nvml_library() {
  static void* const library = [] {
    void* opened = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    const auto init = reinterpret_cast<int (*)()>(opened != nullptr ? dlsym(opened, "nvmlInit_v2") : nullptr);
    return init != nullptr && init() == 0 ? opened : nullptr;
  }();
  return library;
}

// Returns whether the call succeeded. The arguments must have the types of the function's C declaration.
template <typename... Arguments>
bool call_nvml(const char* name, Arguments... arguments) {
  void* function = nvml_library() != nullptr ? dlsym(nvml_library(), name) : nullptr;
  return function != nullptr && reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

}  // namespace

std::string driver_version() {
  std::array<char, 80> text{};  // NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE
  return call_nvml("nvmlSystemGetDriverVersion", text.data(), unsigned{text.size()}) ? text.data() : "unknown";
}

std::optional<GpuUsage> gpu_usage(const std::string& id) {
  const char* look_up =
      id.find(':') == std::string::npos ? "nvmlDeviceGetHandleByUUID" : "nvmlDeviceGetHandleByPciBusId_v2";
  void* device = nullptr;
  NvmlMemory memory{};
  if (!call_nvml(look_up, id.c_str(), &device) || !call_nvml("nvmlDeviceGetMemoryInfo", device, &memory))
    return std::nullopt;
  GpuUsage usage{.memory_used = static_cast<int64_t>(memory.used), .memory_total = static_cast<int64_t>(memory.total)};
  if (NvmlUtilization busy{}; call_nvml("nvmlDeviceGetUtilizationRates", device, &busy))
    usage.utilization_percent = static_cast<int>(busy.gpu);
  return usage;
}

}  // namespace finetune
