#include "dist/supervise/outcome.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/log.h"
#include "dist/launch/signals.h"

namespace finetune {

Outcome failure(ExitCode code, int rank, std::string message) {
  return {.code = static_cast<int>(code), .rank = rank, .message = std::move(message)};
}

Outcome stopped_by(int signal, int rank) {
  return {.code = exit_code_for_signal(signal), .rank = rank, .message = "Stopped by " + signal_name(signal) + "."};
}

Outcome lost(int rank, const std::string& name) {
  return failure(ExitCode::MachineFailed, rank,
                 name + " was lost: its process died, or its machine cannot be reached. See that machine's log.");
}

Outcome silent(int rank, const std::string& name, double seconds) {
  return failure(ExitCode::MachineFailed, rank,
                 fmt::format("{} has stalled: its process has been stopped or frozen for {:g} s (--stall_timeout).",
                             name, seconds));
}

std::string name_ranks(const std::vector<int>& ranks) {
  return fmt::format("{} {}", ranks.size() == 1 ? "rank" : "ranks", fmt::join(ranks, ", "));
}

void show(const Outcome& outcome) {
  if (outcome.orderly()) return;
  if (log::interactive()) log::set_status_line("");
  log::write(outcome.code > exit_code_for_signal(0) ? log::Level::Info : log::Level::Error, outcome.message);
}

}  // namespace finetune
