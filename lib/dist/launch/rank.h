#pragma once

#include <functional>
#include <memory>

#include "dist/launch/world.h"

namespace finetune {

// Runs `body` as one rank and returns the run's exit code; it throws nothing. First it installs the signal handlers,
// takes this rank's share of the cores, leaves only errors in the log of ranks above 0, and meets the other ranks,
// which a process can do only once.
//
// A body that returns, with 0 or with 128+N after a stop, waits for the others to return too. When a body throws, or a
// rank dies or stalls, every rank's process ends at once, wherever it is and without unwinding, and the first error is
// shown once. So whatever must be saved before an error is saved before a barrier that precedes the throw.
int run_rank(World world, const std::function<int(const World&)>& body);

// While one exists on any rank, the others wait as long as it takes, provided that every rank stays alive. For
// downloads and other long work that not all ranks share. On GPUs, wait in Group::barrier: NCCL has its own timeout.
class StallTimeoutPause {
 public:
  explicit StallTimeoutPause(const World& world);
  StallTimeoutPause(const StallTimeoutPause&) = delete;
  StallTimeoutPause& operator=(const StallTimeoutPause&) = delete;
  ~StallTimeoutPause();

 private:
  std::shared_ptr<Monitor> monitor_;
};

}  // namespace finetune
