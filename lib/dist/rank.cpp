#include "dist/rank.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <ctime>

#include "base/log.h"
#include "base/resources.h"
#include "base/strings.h"
#include "dist/monitor.h"

namespace finetune {
namespace {

// One Ctrl-C can arrive twice: `timeout` signals its child and then the whole group, and other wrappers pass on what
// the terminal has already sent.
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

constexpr size_t kLongestMessage = 1 << 16;

// LibTorch's CPU allocator reports a lack of memory with the exception type that LibTorch also uses for bugs.
struct CheckedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override try {
    return c10::GetDefaultCPUAllocator()->allocate(bytes);
  } catch (const c10::Error&) {
    throw MachineError("out of host memory, asking for {}. Close other programs, or run fewer ranks.",
                       format_bytes(static_cast<int64_t>(bytes)));
  }
  c10::DeleterFnPtr raw_deleter() const override { return c10::GetDefaultCPUAllocator()->raw_deleter(); }
  void copy_data(void* to, const void* from, size_t count) const override { default_copy_data(to, from, count); }
};

void prepare_process(const World& world) {
  static CheckedAllocator allocator;
  c10::SetCPUAllocator(&allocator);  // at the lowest priority, so the allocator of lib/ops stays if it is installed
  handle_signals();
  if (environment(kReportVariable)) prctl(PR_SET_NAME, program_invocation_short_name);  // not "exe"
  if (environment("TORCHELASTIC_RUN_ID")) prctl(PR_SET_PDEATHSIG, SIGKILL);  // a killed torchrun leaves its workers
  if (world.rank != 0) log::set_level(log::Level::Error);
  if (!environment("OMP_NUM_THREADS")) {
    const int usable = usable_cores();
    at::set_num_threads(std::clamp(world.cores.value_or(usable / world.local_size), 1, usable));
  }
}

// Turns LibTorch's errors for a lack of GPU memory and for a lost connection into MachineErrors.
int run_with_our_errors(const std::function<int(const World&)>& body, World& world) try {
  prepare_process(world);
  if (world.size > 1) {
    world.monitor = std::make_shared<Monitor>(world);
    world.restart_count = world.monitor->restart_count();
  }
  const int code = body(world);
  if (code == 0) flush_output();  // before the other ranks hear of a success
  return world.monitor ? world.monitor->finish(code) : code;
} catch (const c10::OutOfMemoryError& error) {
  throw MachineError("{}", error.what_without_backtrace());
} catch (const c10::DistError& error) {
  throw MachineError("{}", error.what_without_backtrace());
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
  std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends a `tee` in the pipe, but the checkpoint must still be written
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

int run_rank(World world, const std::function<int(const World&)>& body) {
  Outcome outcome;
  try {
    outcome.code = run_with_our_errors(body, world);
  } catch (const std::exception&) {
    const auto [code, message] = current_failure();
    const std::string who = world.size > 1 && !message.empty() ? fmt::format("rank {}: ", world.rank) : "";
    outcome = {code, world.rank, who + std::string(utf8_prefix(message, kLongestMessage))};
    // An outcome without a message counts as orderly, and the other ranks would go on waiting.
    if (world.size > 1 && outcome.orderly()) outcome.message = "Standard output was closed.";
    if (world.monitor) world.monitor->fail(outcome);
  }
  report(outcome, world.local_rank == 0);
  return outcome.code;
}

StallTimeoutPause::StallTimeoutPause(const World& world) : monitor_(world.monitor) {
  if (monitor_) monitor_->record([](Activity& activity) { ++activity.pause; });
}

StallTimeoutPause::~StallTimeoutPause() {
  if (monitor_) monitor_->record([](Activity& activity) { --activity.pause; });
}

}  // namespace finetune
