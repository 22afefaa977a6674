#include "dist/launch/rank.h"

#include <ATen/Parallel.h>
#include <c10/util/Exception.h>
#include <sys/prctl.h>

#include <algorithm>
#include <cerrno>

#include "base/failure.h"
#include "base/log.h"
#include "base/resources.h"
#include "base/strings.h"
#include "dist/launch/environment.h"
#include "dist/launch/signals.h"
#include "dist/supervise/monitor.h"

namespace finetune {
namespace {

constexpr size_t kLongestMessage = 1 << 16;

void prepare_process(const World& world) {
  handle_signals();
  if (environment(kReportVariable)) prctl(PR_SET_NAME, program_invocation_short_name);  // not "exe"
  if (environment("TORCHELASTIC_RUN_ID")) prctl(PR_SET_PDEATHSIG, SIGKILL);  // a killed torchrun leaves its workers
  if (world.rank != 0) log::set_level(log::Level::Error);
  if (!environment("OMP_NUM_THREADS")) {
    const int usable = usable_cores();
    at::set_num_threads(std::clamp(world.cores.value_or(usable / world.local_size), 1, usable));
  }
}

// LibTorch has its own types for a lack of memory and for a lost connection.
int run_with_our_errors(const std::function<int(const World&)>& body, World& world) try {
  prepare_process(world);
  if (world.size > 1) {
    world.monitor = std::make_shared<Monitor>(world);
    world.restart_count = world.monitor->restart_count();
  }
  const int code = body(world);
  if (code == 0) flush_output();  // before the other ranks hear of a success
  return world.monitor ? world.monitor->finish(code) : code;
} catch (const c10::Error& error) {
  const std::string message = error.what_without_backtrace();
  const bool machine = dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
                       dynamic_cast<const c10::DistError*>(&error) != nullptr ||
                       message.find("can't allocate memory") != std::string::npos;  // the CPU's allocator
  if (!machine) throw;
  throw MachineError("{}", message);
}

}  // namespace

int run_rank(World world, const std::function<int(const World&)>& body) {
  Outcome outcome;
  try {
    outcome.code = run_with_our_errors(body, world);
  } catch (const std::exception&) {
    const auto [code, message] = current_failure();
    const std::string who = world.size > 1 && !message.empty() ? fmt::format("rank {}: ", world.rank) : "";
    outcome = {code, world.rank, who + std::string(utf8_prefix(message, kLongestMessage))};
    if (world.size > 1 && outcome.orderly())
      outcome.message = "Standard output was closed.";  // else the rest would wait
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
