// Stands in for the driver's libnvidia-ml.so.1, with one GPU and one MIG slice.

#include <array>
#include <string_view>

namespace {

constexpr int kNotSupported = 3;
constexpr int kNotFound = 6;
constexpr unsigned long long kGiB = 1 << 30;

std::array<int, 2> devices;

int find(std::string_view id, std::string_view known, int index, void** device) {
  if (id != known) return kNotFound;
  *device = &devices.at(index);
  return 0;
}

}  // namespace

extern "C" {

int nvmlInit_v2() { return 0; }
int nvmlSystemGetDriverVersion(char* /*version*/, unsigned /*length*/) { return kNotSupported; }

int nvmlDeviceGetHandleByUUID(const char* id, void** device) {
  return find(id, "GPU-1", 0, device) == 0 ? 0 : find(id, "MIG-2", 1, device);
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** device) { return find(id, "0000:3b:00.0", 0, device); }

int nvmlDeviceGetUtilizationRates(void* device, unsigned* gpu_and_memory) {
  if (device != devices.data()) return kNotSupported;
  gpu_and_memory[0] = 87;
  gpu_and_memory[1] = 12;
  return 0;
}

int nvmlDeviceGetMemoryInfo(void* /*device*/, unsigned long long* total_free_used) {
  total_free_used[0] = 80 * kGiB;
  total_free_used[1] = 50 * kGiB;
  total_free_used[2] = 30 * kGiB;
  return 0;
}
}
