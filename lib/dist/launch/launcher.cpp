#include "dist/launch/launcher.h"

#include <algorithm>
#include <list>
#include <thread>

#include "base/log.h"
#include "dist/launch/environment.h"
#include "dist/launch/signals.h"
#include "dist/launch/worker.h"
#include "dist/supervise/awake_clock.h"
#include "dist/supervise/rendezvous.h"
#include "dist/supervise/socket.h"

namespace finetune {
namespace {

// After a failure, the time that workers get to tell the other machines and leave by themselves.
constexpr double kGraceSeconds = 2;

std::list<Worker> start_workers(const Layout& layout, const std::vector<std::string>& arguments, Variables variables) {
  // Bound here and handed to rank 0, so that nobody can take the port in between.
  const Descriptor none;
  const Descriptor listener = layout.node_rank == 0 && layout.size() > 1
                                  ? listen_for_ranks(layout.master.address, layout.master.port)
                                  : Descriptor();
  variables["MASTER_ADDR"] = layout.master.address;
  variables["MASTER_PORT"] = std::to_string(listener ? local_port(listener) : layout.master.port);
  variables["WORLD_SIZE"] = std::to_string(layout.size());
  variables["LOCAL_WORLD_SIZE"] = std::to_string(layout.nproc);
  variables["GROUP_RANK"] = std::to_string(layout.node_rank);
  variables[kRunVariable] = layout.master.run;

  std::list<Worker> workers;
  for (int local_rank = 0; local_rank < layout.nproc; ++local_rank) {
    const int rank = layout.node_rank * layout.nproc + local_rank;
    variables["RANK"] = std::to_string(rank);
    variables["LOCAL_RANK"] = std::to_string(local_rank);
    workers.emplace_back(rank, arguments, variables, rank == 0 ? listener : none);
  }
  return workers;
}

std::optional<Outcome> find_failure(const std::list<Worker>& workers, double now, double stall_timeout) {
  for (const Worker& worker : workers) {
    if (!worker.running() && !worker.outcome().orderly()) return worker.outcome();
    // The supervisor would see this too, but there is none before the ranks have met, nor for a single worker.
    if (now - worker.stopped_since().value_or(now) > stall_timeout) {
      return silent(worker.rank(), name_ranks({worker.rank()}), stall_timeout);
    }
  }
  return std::nullopt;
}

// The ranks know which of them failed first. If that one was ours and died without a word, we know how.
Outcome first_cause(const std::list<Worker>& workers, Outcome outcome) {
  for (const Worker& worker : workers) {
    if (const auto& reported = worker.reported(); reported && !reported->orderly()) {
      outcome = *reported;
      break;
    }
  }
  for (const Worker& worker : workers) {
    if (worker.rank() != outcome.rank || worker.running() || worker.outcome().orderly()) continue;
    Outcome own = worker.outcome();
    own.stopping |= outcome.stopping;
    return own;
  }
  return outcome;
}

// Workers that are left when it returns are killed.
Outcome supervise(std::list<Worker> workers, double stall_timeout) {
  AwakeClock clock;
  bool forwarded = false;
  std::optional<Outcome> failure;
  double failed_at = 0;
  while (std::ranges::any_of(workers, &Worker::running) && (!failure || clock.now() - failed_at < kGraceSeconds)) {
    std::this_thread::sleep_for(kTick);
    const double now = clock.now();
    if (!forwarded && stop_signal() != 0) {
      for (const Worker& worker : workers) worker.signal(stop_signal());
      forwarded = true;
    }
    for (Worker& worker : workers) worker.poll(now);
    if (!failure) {
      failure = find_failure(workers, now, stall_timeout);
      failed_at = now;
    }
  }
  return failure ? first_cause(workers, *failure) : workers.front().outcome();
}

}  // namespace

int launch(const Layout& layout, const std::vector<std::string>& arguments, const Variables& extra) {
  handle_signals();
  arm_stop();
  std::signal(SIGCHLD, SIG_DFL);  // ignored, it would discard the workers' exit codes
  Variables variables = extra;
  for (int restarts = 0;; ++restarts) {
    variables[kRestartVariable] = std::to_string(restarts);
    const Outcome outcome = supervise(start_workers(layout, arguments, variables), layout.stall_timeout);
    show(outcome);
    // Every machine's launcher hears the same outcome, so all restart or none does.
    const bool curable = outcome.code == static_cast<int>(ExitCode::MachineFailed) && !outcome.orderly();
    if (!curable || outcome.stopping || stop_signal() != 0 || restarts == layout.max_restarts) return outcome.code;
    log::info("Restarting from the last checkpoint ({} of {}).", restarts + 1, layout.max_restarts);
  }
}

}  // namespace finetune
