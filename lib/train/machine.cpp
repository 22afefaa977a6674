#include "train/machine.h"

#include <ATen/Parallel.h>

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/resources.h"
#include "base/strings.h"

namespace finetune {
namespace {

constexpr int64_t kGpuHeadroom = int64_t{768} << 20;  // NCCL's buffers, and kernels and plans that load later
constexpr int64_t kGpuContext = int64_t{1280} << 20;

// Whether or not it has a driver.
bool has_nvidia_card() {
  std::error_code absent;
  for (const auto& card : fs::directory_iterator("/sys/bus/pci/devices", absent)) {
    const auto says = [&](const char* file, const char* start) {
      return fs::exists(card.path() / file, absent) && read_file(card.path() / file).starts_with(start);
    };
    if (says("vendor", "0x10de") && says("class", "0x03")) return true;
  }
  return fs::exists("/dev/nvidiactl", absent) || fs::exists("/usr/lib/wsl/lib/libcuda.so.1", absent);
}

}  // namespace

Machine Machine::survey(DeviceChoice choice, const std::vector<int>& indices) {
  if (choice == DeviceChoice::Cpu) return {};
  const auto [visible, problem] = ops::survey_gpus();
  if (visible.empty() && (choice == DeviceChoice::Cuda || !indices.empty())) {
    throw MachineError("no GPU can be used, because {}. To use the CPU, pass --device cpu and no --gpus.", problem);
  }
  if (indices.empty()) return {visible, visible.empty() && has_nvidia_card() ? problem : ""};
  Machine machine;
  for (const int index : indices) {
    if (index >= std::ssize(visible)) {
      throw ConfigError("--gpus: there is no GPU {}. Choose from 0 to {}.", index, visible.size() - 1);
    }
    machine.gpus.push_back(visible[index]);
  }
  return machine;
}

Hardware Machine::hardware(int ranks) const {
  if (gpus.empty()) return {.ranks = ranks};
  return {true, std::ranges::min(gpus, {}, &ops::Gpu::capability).capability, ranks};
}

at::Device Machine::device(const World& world) const {
  if (gpus.empty()) return at::kCPU;
  return {at::kCUDA, static_cast<at::DeviceIndex>(gpu(world).index)};
}

std::string Machine::describe(int ranks) const {
  const std::string each = gpus.empty() ? fmt::format("the CPU, {} threads", at::get_num_threads()) : gpus[0].name;
  return ranks == 1 ? each : fmt::format("{} ranks, each on {}", ranks, each);
}

int64_t Machine::memory_limit(const World& world, const TrainerConfig& trainer, int64_t held) const {
  int64_t size = available_memory() + held;
  int64_t free = size / 10 * 9 / world.local_size;
  if (!gpus.empty()) {
    const int64_t sharing = (world.local_size + std::ssize(gpus) - 1) / std::ssize(gpus);
    size = gpu(world).memory;
    // A run that is to repeat must get the same plan, whatever happens to be free.
    free = ((trainer.deterministic ? size - (kGpuContext * sharing) : ops::free_gpu_memory() + held) / sharing) -
           kGpuHeadroom;
  }
  const int64_t asked = resolve_memory_limit(trainer, size).value_or(free);
  if (asked > free) log::note("the memory limit is {}, but only {} is free.", format_bytes(asked), format_bytes(free));
  return std::min(asked, free);
}

int with_device_errors(const std::function<int()>& body) {
  try {
    return body();
  } catch (const c10::OutOfMemoryError& error) {
    throw MachineError("out of GPU memory. If another program uses the GPU, stop it or lower trainer.memory_limit.\n{}",
                       error.what_without_backtrace());
  } catch (const c10::AcceleratorError& error) {
    throw MachineError("the GPU failed. Run `finetune doctor`.\n{}", error.what_without_backtrace());
  }
}

}  // namespace finetune
