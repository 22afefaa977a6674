#include "dist/rank.h"

#include <ATen/Parallel.h>
#include <c10/util/Exception.h>
#include <sys/prctl.h>

#include <algorithm>
#include <cerrno>

#include "base/log.h"
#include "base/resources.h"
#include "base/strings.h"
#include "dist/environment.h"
#include "dist/monitor.h"
#include "dist/signals.h"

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

std::pair<ExitCode, std::string> classify_current_exception() {
  try {
    throw;
  } catch (const Error& error) {
    return {error.code(), error.what()};
  } catch (const std::bad_alloc&) {
    return {ExitCode::MachineFailed, "out of memory."};
  } catch (const c10::Error& error) {
    const std::string message = error.what_without_backtrace();
    const bool machine = dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
                         dynamic_cast<const c10::DistError*>(&error) != nullptr ||
                         message.find("can't allocate memory") != std::string::npos ||  // the CPU's allocator
                         message.find("CUDA error: out of memory") != std::string::npos;
    if (machine) return {ExitCode::MachineFailed, message};
    return {ExitCode::Bug, fmt::format("this is a bug: {}", error.what())};
  } catch (const std::exception& error) {
    return {ExitCode::Bug, fmt::format("this is a bug: {}", error.what())};
  }
}

}  // namespace

int run_rank(World world, const std::function<int(const World&)>& body) {
  Outcome outcome;
  try {
    prepare_process(world);
    if (world.size > 1) {
      world.monitor = std::make_shared<Monitor>(world);
      world.restart_count = world.monitor->restart_count();
    }
    outcome.code = body(world);
    if (world.monitor) outcome.code = world.monitor->finish(outcome.code);
  } catch (const std::exception&) {
    const auto [code, message] = classify_current_exception();
    const std::string who = world.size > 1 ? fmt::format("rank {}: ", world.rank) : "";
    outcome = failure(code, world.rank, who + std::string(utf8_prefix(message, kLongestMessage)));
    if (world.monitor) world.monitor->fail(outcome);
  }
  report(outcome, world.local_rank == 0);
  return outcome.code;
}

Patience::Patience(const World& world) : monitor_(world.monitor) {
  if (monitor_) monitor_->record([](Activity& activity) { ++activity.patience; });
}

Patience::~Patience() {
  if (monitor_) monitor_->record([](Activity& activity) { --activity.patience; });
}

}  // namespace finetune
