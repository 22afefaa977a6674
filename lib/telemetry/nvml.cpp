#include "telemetry/nvml.h"

#include <dlfcn.h>

#include <array>

namespace finetune {
namespace {

// The little of NVML's C interface that is needed. Its calls return 0 for success.
struct Nvml {
  using Device = void*;
  struct Utilization {
    unsigned gpu, memory;
  };
  struct Memory {
    unsigned long long total, free, used;
  };

  int (*init)() = nullptr;
  int (*by_uuid)(const char*, Device*) = nullptr;
  int (*by_pci_id)(const char*, Device*) = nullptr;
  int (*utilization)(Device, Utilization*) = nullptr;
  int (*memory)(Device, Memory*) = nullptr;
  int (*driver_version)(char*, unsigned) = nullptr;
};

std::optional<Nvml> load_nvml() {
  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  if (library == nullptr) return std::nullopt;
  const auto find = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
  };
  Nvml nvml;
  const bool complete = find(nvml.init, "nvmlInit_v2") && find(nvml.by_uuid, "nvmlDeviceGetHandleByUUID") &&
                        find(nvml.by_pci_id, "nvmlDeviceGetHandleByPciBusId_v2") &&
                        find(nvml.utilization, "nvmlDeviceGetUtilizationRates") &&
                        find(nvml.memory, "nvmlDeviceGetMemoryInfo") &&
                        find(nvml.driver_version, "nvmlSystemGetDriverVersion");
  return complete && nvml.init() == 0 ? std::optional(nvml) : std::nullopt;
}

const std::optional<Nvml>& library() {
  static const std::optional<Nvml> nvml = load_nvml();
  return nvml;
}

}  // namespace

std::string driver_version() {
  std::array<char, 80> text{};  // NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE
  return library() && library()->driver_version(text.data(), text.size()) == 0 ? text.data() : "unknown";
}

std::optional<GpuUsage> gpu_usage(const std::string& id) {
  const std::optional<Nvml>& nvml = library();
  if (!nvml) return std::nullopt;
  const auto look_up = id.find(':') == std::string::npos ? nvml->by_uuid : nvml->by_pci_id;
  Nvml::Device device = nullptr;
  Nvml::Memory memory{};
  if (look_up(id.c_str(), &device) != 0 || nvml->memory(device, &memory) != 0) return std::nullopt;

  GpuUsage usage{.memory_used = static_cast<int64_t>(memory.used), .memory_total = static_cast<int64_t>(memory.total)};
  Nvml::Utilization utilization{};
  if (nvml->utilization(device, &utilization) == 0) usage.utilization_percent = static_cast<int>(utilization.gpu);
  return usage;
}

}  // namespace finetune
