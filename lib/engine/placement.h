#pragma once

#include "dist/collective/group.h"
#include "engine/machine.h"

namespace finetune {

// One rank's device, and its line to the others.
struct Placement {
  // Opens the device and joins the group.
  Placement(const Machine& machine, const World& world, const TrainerConfig& trainer);

  // Checks every kind of transfer that the backend uses. NCCL takes its buffers at the first of each, so this comes
  // before memory_limits. Under fsdp on GPUs, it gives the bytes a second that a gather brings to the slowest rank.
  std::optional<double> open_links(BackendType backend) const;

  // Every rank's, in order.
  std::vector<int64_t> gather(int64_t value) const;
  // The oldest GPU of all the machines decides.
  Hardware agreed_hardware() const;
  // What each rank may reserve, where this one already holds `held` bytes that it can reuse or give up.
  std::vector<int64_t> memory_limits(const TrainerConfig& trainer, int64_t held) const;
  int64_t host_limit() const;
  // Gives every rank's `buffer` rank 0's values. Without those, zeros.
  void broadcast(const Tensor& values, const Tensor& buffer) const;

  const Machine& machine;
  World world;
  at::Device device;
  std::unique_ptr<Group> group;
};

}  // namespace finetune
