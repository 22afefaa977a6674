#include "dist/launcher.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <list>

#include "base/log.h"
#include "dist/monitor.h"
#include "dist/rank.h"
#include "telemetry/socket.h"

namespace finetune {
namespace {

// After a failure, the time that workers get to tell the other machines and to exit by themselves.
constexpr double kGraceSeconds = 2;

Process start_worker(const std::vector<std::string>& arguments, Variables variables, const Descriptor& report,
                     const Descriptor& listener) {
  if (!report) throw MachineError("cannot start a worker: {}.", std::strerror(errno));
  variables[kReportVariable] = std::to_string(report.get());
  variables[kListenerVariable] = listener ? std::to_string(listener.get()) : "";
  std::map<int, int> inherited = {{report.get(), report.get()}};
  if (listener) inherited[listener.get()] = listener.get();
  return {{"/proc/self/exe", arguments, variables, inherited}, "Lower --nproc."};
}

std::optional<Outcome> read_report(const Descriptor& file) {
  std::string line(std::max<off_t>(lseek(file.get(), 0, SEEK_END), 0), '\0');
  if (pread(file.get(), line.data(), line.size(), 0) < 0) return std::nullopt;
  const auto message = decode(line);
  return message ? std::optional(message->outcome) : std::nullopt;
}

std::list<Worker> start_workers(const Layout& layout, const std::vector<std::string>& arguments, Variables variables) {
  // Bound here and handed to rank 0, so that no other program can take the port in between.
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
    // The supervisor notices a stopped worker too, but does not exist for a single worker, or before rank 0 starts it.
    if (now - worker.stopped_since().value_or(now) > stall_timeout) {
      return silent(worker.rank(), name_ranks({worker.rank()}), stall_timeout);
    }
  }
  return std::nullopt;
}

// The ranks know which rank failed first. If that rank ran here and died without a report, its status tells how.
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

// Workers that still run when this function returns are killed.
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

Worker::Worker(int rank, const std::vector<std::string>& arguments, Variables variables, const Descriptor& listener)
    : rank_(rank),
      report_(memfd_create("finetune-report", MFD_CLOEXEC)),
      process_(start_worker(arguments, std::move(variables), report_, listener)) {}

void Worker::signal(int signal) const {
  if (running()) forward_signal(process_.id(), signal);
}

void Worker::poll(double now) {
  const std::optional<int> status = process_.poll();
  if (!status) return;
  stopped_since_ = WIFSTOPPED(*status) ? std::optional(now) : std::nullopt;
  if (!running()) reported_ = read_report(report_);
}

Outcome Worker::outcome() const {
  if (reported_) return *reported_;
  const int status = process_.status().value_or(0);
  if (WIFSIGNALED(status)) {
    const int signal = WTERMSIG(status);
    // A stop signal kills only a worker that has no handler yet.
    if (std::ranges::count(kStopSignals, signal) > 0) return stopped_by(signal, rank_);
    return failure(ExitCode::MachineFailed, rank_,
                   fmt::format("rank {} was killed by {}.{}", rank_, signal_name(signal),
                               signal == SIGKILL ? " If nobody sent the signal, the machine ran out of memory." : ""));
  }
  const int code = WEXITSTATUS(status);
  if (code == 0) return {};
  if (code > exit_code_for_signal(0)) return stopped_by(code - exit_code_for_signal(0), rank_);
  return {.code = code <= static_cast<int>(ExitCode::Diverged) ? code : static_cast<int>(ExitCode::MachineFailed),
          .rank = rank_,
          .message = fmt::format("rank {} exited with code {}.", rank_, code)};
}

int launch(const Layout& layout, const std::vector<std::string>& arguments, const Variables& extra) {
  handle_signals();
  arm_stop();
  Variables variables = extra;
  for (int restarts = 0;; ++restarts) {
    variables[kRestartVariable] = std::to_string(restarts);
    const Outcome outcome = supervise(start_workers(layout, arguments, variables), layout.stall_timeout);
    show(outcome);
    // Every machine's launcher hears the same outcome, so either all machines restart or none does.
    const bool curable = outcome.code == static_cast<int>(ExitCode::MachineFailed) && !outcome.orderly();
    if (!curable || outcome.stopping || stop_signal() != 0 || restarts == layout.max_restarts) return outcome.code;
    log::info("Restarting from the last checkpoint ({} of {}).", restarts + 1, layout.max_restarts);
  }
}

}  // namespace finetune
