#include <cuda_runtime_api.h>

#include "base/error.h"
#include "telemetry/nvml.h"

namespace finetune {

std::string gpu_uuid(int device_index) {
  cudaDeviceProp properties{};
  if (const cudaError_t status = cudaGetDeviceProperties(&properties, device_index); status != cudaSuccess) {
    throw MachineError("cannot query GPU {}: {}.", device_index, cudaGetErrorString(status));
  }
  std::string uuid = "GPU";
  for (int index = 0; index < 16; ++index) {
    if (index == 0 || index == 4 || index == 6 || index == 8 || index == 10) uuid += '-';
    uuid += fmt::format("{:02x}", static_cast<unsigned char>(properties.uuid.bytes[index]));
  }
  return uuid;
}

}  // namespace finetune
