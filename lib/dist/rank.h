#pragma once

#include <array>
#include <csignal>
#include <functional>

#include "dist/world.h"

namespace finetune {

// Runs `body` as one rank, and returns the run's exit code without throwing. Before `body`, run_rank installs the
// signal handlers, takes this rank's share of the cores, limits the log of ranks above 0 to errors, and joins the other
// ranks, which a process can do only once.
//
// A body that returns, with 0 or with 128+N after a stop, waits for the others to return too. When a body throws, or a
// rank dies or stalls, every rank's process ends at once, wherever it is and without unwinding, and the first error is
// shown once. To save something before failing, save, wait at a barrier, and then throw.
int run_rank(World world, const std::function<int(const World&)>& body);

// Suspends --stall_timeout on all ranks while the object lives, provided that every rank stays alive. For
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

// The signals that ask a run to save and stop.
constexpr std::array<int, 4> kStopSignals = {SIGINT, SIGTERM, SIGUSR1, SIGHUP};

constexpr int exit_code_for_signal(int signal) { return 128 + signal; }

// From now on a stop signal ends the process with 128+N, and a closed pipe does not. Called by launch and run_rank.
void handle_signals();

// From now on a stop signal only sets stop_signal(), which the caller polls in order to save and return 128+N.
// A second Ctrl-C still ends the process at once; one signal that comes by two routes counts once.
void arm_stop();

// Undoes arm_stop, once nothing is left to save.
void disarm_stop();

// The first stop signal, or 0. The signal reaches ranks at different moments, so ranks must agree on when to stop.
int stop_signal();

std::string signal_name(int signal);  // "SIGTERM"

// The rest is for the launcher and the monitor.

// Passes a signal on, marked so that it is never taken for a second Ctrl-C.
void forward_signal(pid_t process, int signal);
// Acts as if the signal had been forwarded to this process.
void request_stop(int signal);
// While deferred, a signal that would end the process sets exit_signal(), so that other ranks can be told first.
void defer_signal_exit(bool deferred);
int exit_signal();

}  // namespace finetune
