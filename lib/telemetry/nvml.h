#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace finetune {

struct GpuUsage {
  std::optional<int> utilization_percent;  // a MIG slice has none
  int64_t memory_used = 0;                 // bytes, of all processes
  int64_t memory_total = 0;
};

// "GPU-..." for a CUDA device index, which NVML's own indices need not match. Empty in a build without CUDA.
std::string gpu_uuid(int device_index);

// By UUID or by PCI id ("0000:3b:00.0"). Empty when the driver's NVML library is absent or does not know the GPU.
std::optional<GpuUsage> gpu_usage(const std::string& id);

// Such as "580.65.06", or "unknown".
std::string driver_version();

}  // namespace finetune
