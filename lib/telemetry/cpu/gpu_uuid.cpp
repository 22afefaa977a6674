#include "telemetry/nvml.h"

namespace finetune {

std::string gpu_uuid(int /*device_index*/) { return ""; }

}  // namespace finetune
