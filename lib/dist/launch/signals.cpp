#include "dist/launch/signals.h"

#include <fmt/format.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <ctime>

namespace finetune {
namespace {

// A wrapper such as `timeout` signals its child and then the whole group; another passes on what the terminal sent.
constexpr int64_t kEchoFromSameSenderMs = 50;
constexpr int64_t kEchoFromOtherSenderMs = 2000;

std::atomic<bool> armed = false;
std::atomic<bool> exit_deferred = false;
std::atomic<int> first_signal = 0;
std::atomic<int> fatal_signal = 0;
std::atomic<int64_t> first_interrupt_ms = 0;
std::atomic<pid_t> first_interrupter = 0;

void exit_by(int signal) {
  if (!exit_deferred) _exit(exit_code_for_signal(signal));
  fatal_signal = signal;
}

bool is_second_interrupt(pid_t sender) {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  const int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
  int64_t first = 0;
  if (first_interrupt_ms.compare_exchange_strong(first, now)) {
    first_interrupter = sender;
    return false;
  }
  return now - first > (sender == first_interrupter ? kEchoFromSameSenderMs : kEchoFromOtherSenderMs);
}

void on_signal(int signal, siginfo_t* info, void* /*context*/) {
  if (signal == SIGINT && info->si_code != SI_QUEUE && is_second_interrupt(info->si_pid)) exit_by(signal);
  request_stop(signal);
}

}  // namespace

void handle_signals() {
  struct sigaction action {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int signal : kStopSignals) {
    struct sigaction before {};
    sigaction(signal, nullptr, &before);
    const bool under_nohup = signal == SIGHUP && before.sa_handler == SIG_IGN;
    if (!under_nohup) sigaction(signal, &action, nullptr);
  }
  std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends the `tee` behind us, and the checkpoint must still be written
  std::signal(SIGXFSZ, SIG_IGN);  // a limit on file size is then a failed write, like a full disk
}

void arm_stop() { armed = true; }

void disarm_stop() { armed = false; }

int stop_signal() { return first_signal; }

std::string signal_name(int signal) {
  const char* name = sigabbrev_np(signal);
  return name != nullptr ? fmt::format("SIG{}", name) : fmt::format("signal {}", signal);
}

void forward_signal(pid_t process, int signal) { sigqueue(process, signal, {}); }

void request_stop(int signal) {
  int none = 0;
  first_signal.compare_exchange_strong(none, signal);
  if (!armed) exit_by(first_signal);
}

void defer_signal_exit(bool deferred) { exit_deferred = deferred; }

int exit_signal() { return fatal_signal; }

}  // namespace finetune
