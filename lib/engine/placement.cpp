#include "engine/placement.h"

#include <ATen/Context.h>

#include <algorithm>
#include <cmath>

#include "base/resources.h"
#include "dist/collective/checks.h"
#include "ops/dispatch.h"
#include "ops/matmul.h"
#include "ops/memory.h"
#include "telemetry/nvml.h"

namespace finetune {
namespace {

constexpr int64_t kGpuLinkBytes = 32 << 20;  // large enough for the route that gradients and layers take
constexpr int64_t kCpuLinkBytes = 4 << 10;

at::Device open_device(at::Device device, const TrainerConfig& trainer) {
  ops::count_cpu_tensors();
  if (device.is_cuda()) {
    ops::activate_gpu(device);
    at::globalContext().setDeterministicAlgorithms(trainer.deterministic, /*warn_only=*/false);
    at::globalContext().setDeterministicFillUninitializedMemory(false);
    ops::use_twins_on_gpu(trainer.plain_kernels);
    ops::reserve_matmul_workspace(device);
  }
  ops::reset_peak_memory(device);
  return device;
}

}  // namespace

Placement::Placement(const Machine& machine, const World& world, const TrainerConfig& trainer)
    : machine(machine),
      world(world),
      device(open_device(machine.device(world), trainer)),
      group(join_group(world, device)) {}

std::optional<double> Placement::open_links(BackendType backend) const {
  const int64_t bytes = device.is_cuda() ? kGpuLinkBytes : kCpuLinkBytes;
  check_all_reduces(*group, device, bytes);
  if (backend == BackendType::Pipeline) check_neighbours(*group, device, bytes / 4);
  if (backend != BackendType::Fsdp || world.size == 1) return std::nullopt;
  const double seconds = time_all_gather(*group, device, bytes);
  const int64_t slowest = std::ranges::max(gather(std::llround(1e9 * seconds)));
  const auto arrived = static_cast<double>(bytes) * (1 - (1.0 / world.size));
  return device.is_cuda() ? std::optional(arrived * 1e9 / static_cast<double>(slowest)) : std::nullopt;
}

std::vector<int64_t> Placement::gather(int64_t value) const {
  std::vector<int64_t> values;
  for (const std::string& text : group->exchange(std::to_string(value))) values.push_back(std::stoll(text));
  return values;
}

Hardware Placement::agreed_hardware() const {
  Hardware hardware = machine.hardware(world.size);
  hardware.compute_capability = static_cast<int>(std::ranges::min(gather(hardware.compute_capability)));
  return hardware;
}

// A scheduler may show each rank only its own GPU, as number 0. So those that share one are found by its UUID.
std::vector<int64_t> Placement::memory_limits(const TrainerConfig& trainer, int64_t held) const {
  int64_t sharing = machine.ranks_to_a_device(world);
  if (device.is_cuda()) {
    ops::release_gpu_memory();
    const std::string own = gpu_uuid(device.index());
    if (world.size > 1) sharing = std::ranges::count(group->exchange(own), own);
  }
  return gather(machine.memory_limit(world, sharing, trainer, held));
}

int64_t Placement::host_limit() const {
  return std::ranges::min(gather(available_memory() / 10 * 9 / world.local_size));
}

void Placement::broadcast(const Tensor& values, const Tensor& buffer) const {
  world.rank == 0 && values.defined() ? buffer.copy_(values) : buffer.zero_();
  group->all_reduce(buffer);
}

}  // namespace finetune
