#pragma once

#include "config/compatibility.h"
#include "dist/group.h"
#include "dist/world.h"
#include "engine/hosts.h"
#include "ops/device.h"
#include "weights/model_setup.h"

namespace finetune {

// What a run computes on.
struct Machine {
  std::vector<ops::Gpu> gpus;  // none: the CPU
  std::string why_cpu;         // if the machine has an NVIDIA card all the same

  // Asking for a GPU where none can be used is a MachineError that says why. No `indices` means all.
  static Machine survey(DeviceChoice choice, const std::vector<int>& indices);

  Hardware hardware(int ranks) const;
  // Ranks beyond the GPUs share them.
  const ops::Gpu& gpu(const World& world) const { return gpus[world.local_rank % gpus.size()]; }
  // A ConfigError if so many ranks or workers would have to share a GPU that only one process can open.
  void require_room_for(int processes) const;
  at::Device device(const World& world) const;
  std::string describe(int ranks) const;
  // The most ranks that share a device, if this machine's ranks all see the same GPUs.
  int64_t ranks_to_a_device(const World& world) const;
  // What this rank may reserve, once its device is active, with the `held` bytes that it has already.
  int64_t memory_limit(const World& world, int64_t sharing, const TrainerConfig& trainer, int64_t held = 0) const;
};

// What a run may take of this machine's memory.
int64_t host_memory_limit();

// What a run may reserve on such a card, were it idle.
int64_t memory_limit_on(const Card& card, const TrainerConfig& trainer);

// Calls `body`, and turns failures of the GPU, its memory and its links into MachineErrors.
int with_device_errors(const std::function<int()>& body);

// One rank's device, and its connection to the other ranks.
struct Placement {
  // Opens the device and joins the group.
  Placement(const Machine& machine, const World& world, const TrainerConfig& trainer);

  // Divides the ranks by backend.replicas. Until then, all ranks form one replica.
  void form_replicas(int64_t count);
  // The ranks over which a model is divided, into stages or into shards.
  Group& replica() const { return subgroup ? *subgroup : *group; }

  // Checks every kind of transfer that the backend uses. NCCL takes its buffers at the first of each, so call this
  // before memory_limits. Under fsdp on GPUs, returns the bytes a second that a gather brings to the slowest rank.
  std::optional<double> open_links(const Mesh& mesh) const;

  // The oldest GPU of all the machines decides.
  Hardware agreed_hardware() const;
  // What each rank may reserve, where this one already holds `held` bytes that it can reuse or give up.
  std::vector<int64_t> memory_limits(const TrainerConfig& trainer, int64_t held) const;
  // What the ranks may take of each machine, where this one already holds `held` bytes there.
  std::vector<Host> hosts(int64_t held) const;
  // Gives every rank's `buffer` rank 0's values. Without those, zeros.
  void broadcast(const Tensor& values, const Tensor& buffer) const;

  const Machine& machine;
  World world;
  at::Device device;
  std::unique_ptr<Group> group;     // of all the ranks
  std::unique_ptr<Group> subgroup;  // see replica()
};

}  // namespace finetune
