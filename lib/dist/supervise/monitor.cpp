#include "dist/supervise/monitor.h"

#include <unistd.h>

#include "dist/launch/environment.h"
#include "dist/launch/signals.h"

namespace finetune {
namespace {

// How long a failed rank waits to hear whether it was the first.
constexpr double kVerdictSeconds = 2;

}  // namespace

void report(const Outcome& outcome, bool speaker) {
  if (const auto file = integer_variable(kReportVariable)) {
    const std::string line = encode({.kind = Message::Kind::End, .outcome = outcome});
    if (pwrite(*file, line.data(), line.size(), 0) == std::ssize(line)) return;
  }
  if (speaker) show(outcome);
}

Monitor::Monitor(const World& world) : world_(world), rendezvous_(join_rendezvous(world)) {
  if (rendezvous_.answer.kind == Message::Kind::End) leave(rendezvous_.answer.outcome, 0);
  defer_signal_exit(true);
  thread_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

void Monitor::record(const std::function<void(Activity&)>& change) {
  const std::lock_guard lock(mutex_);
  change(activity_);
}

int Monitor::finish(int exit_code) {
  record([&](Activity& activity) {
    activity.finished = true;
    activity.exit_code = exit_code;
  });
  thread_.join();
  defer_signal_exit(false);
  return exit_code_;
}

void Monitor::fail(const Outcome& outcome) {
  {
    const std::lock_guard lock(mutex_);
    failure_ = outcome;
  }
  for (;;) pause();
}

void Monitor::watch(const std::stop_token& stop) {
  Connection& supervisor = rendezvous_.connection;
  AwakeClock clock;
  double beat_at = -kBeatSeconds;
  bool answered = true;
  std::optional<double> failed_at;
  while (!stop.stop_requested()) {
    for (const Message& message : supervisor.receive(true)) {
      if (message.kind == Message::Kind::End) {
        supervisor.close();
        if (!message.outcome.orderly()) leave(message.outcome, 0);
        exit_code_ = message.outcome.code;
        return;
      }
      if (message.stop_signal != 0) request_stop(message.stop_signal);
      answered = true;
    }

    const double now = clock.now();
    if (!supervisor.open()) leave(lost(0, "rank 0"), 1);
    if (const auto failure = own_failure()) {
      if (!failed_at) {
        supervisor.send({.kind = Message::Kind::End, .outcome = *failure});
        failed_at = now;
      }
      if (now - *failed_at > kVerdictSeconds) leave(*failure, world_.rank);
    } else if (answered && now - beat_at >= kBeatSeconds) {
      supervisor.send({.kind = Message::Kind::Beat, .stop_signal = stop_signal(), .activity = activity()});
      beat_at = now;
      answered = false;
    } else if (now - beat_at > world_.stall_timeout + kVerdictSeconds) {
      leave(silent(0, "rank 0", world_.stall_timeout), 1);
    }
  }
}

std::optional<Outcome> Monitor::own_failure() {
  const std::lock_guard lock(mutex_);
  if (!failure_ && exit_signal() != 0) failure_ = stopped_by(exit_signal(), world_.rank);
  return failure_;
}

Activity Monitor::activity() {
  const std::lock_guard lock(mutex_);
  return activity_;
}

void Monitor::leave(Outcome outcome, int speaker) {
  rendezvous_.connection.close();  // the supervisor waits for this, and a large process is slow to end
  outcome.stopping |= stop_signal() != 0;
  report(outcome, world_.rank == speaker);
  _exit(outcome.code);
}

}  // namespace finetune
