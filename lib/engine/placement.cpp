#include "engine/placement.h"

#include <ATen/Context.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/resources.h"
#include "base/strings.h"
#include "dist/group.h"
#include "kernels/failure.h"
#include "ops/dispatch.h"
#include "ops/matmul.h"
#include "ops/tensors.h"
#include "simd/kernels.h"
#include "telemetry/nvml.h"
#include "telemetry/socket.h"

namespace finetune {
namespace {

constexpr int64_t kGpuHeadroom = int64_t{768} << 20;  // kernels, graphs and cuDNN's plans, which load later
constexpr int64_t kGpuContext = int64_t{1280} << 20;

// With or without a driver.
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

constexpr const char* kGpuAdvice = "Run `finetune doctor`, and resume from the last checkpoint.";

// With a dead context, even LibTorch's destructors throw, which would end the program as a crash.
void exit_plainly_if_gpu_is_dead() {
  static const std::terminate_handler usual = std::set_terminate([] {
    const std::string cause = ops::fatal_gpu_error();
    if (cause.empty()) usual();
    log::write(log::Level::Error, fmt::format("the GPU failed: {}. {}", cause, kGpuAdvice));
    std::_Exit(static_cast<int>(ExitCode::MachineFailed));
  });
}

constexpr int64_t kGpuLinkBytes = 32 << 20;  // large enough for the route that gradients and layers take
constexpr int64_t kCpuLinkBytes = 4 << 10;

at::Device open_device(at::Device device, const TrainerConfig& trainer) {
  ops::count_cpu_tensors();
  ops::use_references(trainer.plain_kernels);
  if (device.is_cuda()) {
    ops::activate_gpu(device);
    at::globalContext().setDeterministicAlgorithms(trainer.deterministic, /*warn_only=*/false);
    at::globalContext().setDeterministicFillUninitializedMemory(false);
    ops::reserve_matmul_workspace(device);
  }
  ops::reset_peak_memory(device);
  return device;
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

void Machine::require_room_for(int processes) const {
  for (size_t i = 0; i < gpus.size() && std::cmp_less(gpus.size() + i, processes); ++i) {
    if (!gpus[i].exclusive) continue;
    throw ConfigError("GPU {} is in exclusive-process mode, so {} processes cannot share {}. Lower --nproc to {}.",
                      gpus[i].index, processes, gpus.size() == 1 ? "it" : fmt::format("the {} GPUs", gpus.size()),
                      gpus.size());
  }
}

at::Device Machine::device(const World& world) const {
  if (gpus.empty()) return at::kCPU;
  return {at::kCUDA, static_cast<at::DeviceIndex>(gpu(world).index)};
}

std::string Machine::describe(int ranks) const {
  const auto threads = simd::thread_count();
  const std::string each =
      gpus.empty() ? fmt::format("the CPU, {} thread{}", threads, threads == 1 ? "" : "s") : gpus[0].name;
  return ranks == 1 ? each : fmt::format("{} ranks, each on {}", ranks, each);
}

int64_t Machine::ranks_to_a_device(const World& world) const {
  return gpus.empty() ? world.local_size : (world.local_size + std::ssize(gpus) - 1) / std::ssize(gpus);
}

int64_t Machine::memory_limit(const World& world, int64_t sharing, const TrainerConfig& trainer, int64_t held) const {
  int64_t size = available_memory() + held;
  int64_t free = size / 10 * 9 / sharing;
  if (!gpus.empty()) {
    size = gpu(world).memory;
    // A run that is to repeat must get the same plan, whatever happens to be free.
    free = ((trainer.deterministic ? size - (kGpuContext * sharing) : ops::free_gpu_memory() + held) / sharing) -
           kGpuHeadroom;
  }
  const int64_t asked = resolve_memory_limit(trainer, size).value_or(free);
  if (asked > free) log::note("the memory limit is {}, but only {} is free.", format_bytes(asked), format_bytes(free));
  return std::min(asked, free);
}

int64_t host_memory_limit() { return available_memory() / 100 * kUsableHostPercent; }

int64_t memory_limit_on(const Card& card, const TrainerConfig& trainer) {
  const int64_t free = card.memory - kGpuContext - kGpuHeadroom;
  return std::min(free, resolve_memory_limit(trainer, card.memory).value_or(free));
}

int with_device_errors(const std::function<int()>& body) {
  exit_plainly_if_gpu_is_dead();
  try {
    return body();
  } catch (const c10::OutOfMemoryError& error) {
    throw MachineError(
        "out of GPU memory. {}\n{}",
        ops::gpu_memory_was_taken()
            ? "If another program uses the GPU, stop it or lower trainer.memory_limit."
            : "The plan was too small, which is a bug. Please report it; a lower trainer.pass_tokens may get round it.",
        error.what_without_backtrace());
  } catch (const std::exception& error) {
    const auto* of_libtorch = dynamic_cast<const c10::Error*>(&error);
    const std::string message = of_libtorch != nullptr ? of_libtorch->what_without_backtrace() : error.what();
    // The first call to meet a fault reports it, in whatever type its library throws.
    if (const std::string cause = ops::fatal_gpu_error(); !cause.empty()) {
      throw MachineError("the GPU failed: {}. {}\n{}", cause, kGpuAdvice, message);
    }
    if (dynamic_cast<const kernels::Failure*>(&error) != nullptr ||
        dynamic_cast<const c10::AcceleratorError*>(&error) != nullptr) {
      throw MachineError("the GPU failed. {}\n{}", kGpuAdvice, message);
    }
    // LibTorch throws its base type when cuBLAS or cuDNN fails, and also for some mistakes of ours.
    if (!ops::holds_gpu() || typeid(error) != typeid(c10::Error)) throw;
    throw MachineError("the GPU failed, or LibTorch refused a call. {} Please report a failure that repeats.\n{}",
                       kGpuAdvice, message);
  }
}

Placement::Placement(const Machine& machine, const World& world, const TrainerConfig& trainer)
    : machine(machine),
      world(world),
      device(open_device(machine.device(world), trainer)),
      group(join_group(world, device)) {}

void Placement::form_replicas(int64_t count) {
  if (count == 1) return;
  const auto size = static_cast<int>(world.size / count);
  subgroup = join_subgroup(world, device, size);
  const std::vector<std::string> hosts = subgroup->gather(machine_name());
  if (!group->any(size <= world.local_size && std::ranges::count(hosts, hosts[0]) < size)) return;
  log::warning(
      "a replica of {} ranks spans machines, so its layers or activations cross the network. Choose backend.replicas "
      "so that each machine holds whole replicas, and give each machine consecutive ranks.",
      size);
}

std::optional<double> Placement::open_links(const Mesh& mesh) const {
  const int64_t bytes = device.is_cuda() ? kGpuLinkBytes : kCpuLinkBytes;
  check_all_reduces(*group, device, bytes);
  if (mesh.stages > 1) check_neighbours(replica(), device, bytes / 4);
  if (mesh.shards == 1) return std::nullopt;
  const double slowest = std::ranges::max(group->gather(time_all_gather(replica(), device, bytes)));
  const auto arrived = static_cast<double>(bytes) * (1 - (1.0 / mesh.shards));
  return device.is_cuda() ? std::optional(arrived / slowest) : std::nullopt;
}

Hardware Placement::agreed_hardware() const {
  Hardware hardware = machine.hardware(world.size);
  hardware.compute_capability = std::ranges::min(group->gather(hardware.compute_capability));
  return hardware;
}

// A scheduler may show each rank only its own GPU, as number 0. So ranks that share a GPU are found by its UUID.
std::vector<int64_t> Placement::memory_limits(const TrainerConfig& trainer, int64_t held) const {
  int64_t sharing = machine.ranks_to_a_device(world);
  if (device.is_cuda()) {
    ops::release_gpu_memory();
    const std::string own = gpu_uuid(device.index());
    if (world.size > 1) sharing = std::ranges::count(group->gather(own), own);
  }
  return group->gather(machine.memory_limit(world, sharing, trainer, held));
}

// A sweep's workers are runs of their own, and each gets an equal share of its machine.
std::vector<Host> Placement::hosts(int64_t held) const {
  const std::vector<std::string> names = group->gather(machine_name());
  const int64_t neighbours = std::ranges::count(names, names[world.rank]);
  const std::vector<int64_t> shares =
      group->gather((host_memory_limit() / std::max<int64_t>(world.local_size, neighbours)) + held);
  std::map<std::string, Host> by_name;
  for (int rank = 0; rank < world.size; ++rank) {
    Host& host = by_name[names[rank]];
    host.limit += shares[rank];
    host.ranks.push_back(rank);
  }
  std::vector<Host> hosts;
  for (const auto& [name, host] : by_name) hosts.push_back(host);
  return hosts;
}

void Placement::broadcast(const Tensor& values, const Tensor& buffer) const {
  world.rank == 0 && values.defined() ? buffer.copy_(values) : buffer.zero_();
  group->all_reduce(buffer);
}

}  // namespace finetune
