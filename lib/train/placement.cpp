#include "train/placement.h"

#include <ATen/Context.h>

#include <algorithm>

#include "base/resources.h"
#include "ops/memory.h"

namespace finetune {
namespace {

at::Device open_device(at::Device device, const TrainerConfig& trainer) {
  ops::count_cpu_tensors();
  if (device.is_cuda()) {
    ops::activate_gpu(device);
    at::globalContext().setDeterministicAlgorithms(trainer.deterministic, /*warn_only=*/false);
    at::globalContext().setDeterministicFillUninitializedMemory(false);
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

std::vector<int64_t> Placement::memory_limits(const TrainerConfig& trainer, int64_t held) const {
  if (device.is_cuda()) ops::release_gpu_memory();
  return gather(machine.memory_limit(world, trainer, held));
}

int64_t Placement::host_limit() const {
  return std::ranges::min(gather(available_memory() / 10 * 9 / world.local_size));
}

void Placement::broadcast(const Tensor& values, const Tensor& buffer) const {
  world.rank == 0 && values.defined() ? buffer.copy_(values) : buffer.zero_();
  group->all_reduce(buffer);
}

}  // namespace finetune
