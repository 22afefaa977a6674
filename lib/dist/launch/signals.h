#pragma once

#include <sys/types.h>

#include <array>
#include <csignal>
#include <string>

namespace finetune {

constexpr std::array<int, 4> kStopSignals = {SIGINT, SIGTERM, SIGUSR1, SIGHUP};

constexpr int exit_code_for_signal(int signal) { return 128 + signal; }

// From now on a stop signal ends the process with 128+N, and a closed pipe does not. launch and run_rank call it.
void handle_signals();

// From now on a stop signal only sets stop_signal(), and the caller is to poll it, save and return 128+N.
// A second Ctrl-C still ends the process at once; one signal that comes by two routes counts once.
void arm_stop();

// Once nothing is left to save.
void disarm_stop();

// The first stop signal, or 0. It reaches every rank, but not at the same moment: ranks must agree on when to stop.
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
