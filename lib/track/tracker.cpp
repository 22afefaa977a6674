#include "track/tracker.h"

#include <csignal>

#include "base/log.h"
#include "base/strings.h"
#include "track/mlflow_run.h"

namespace finetune {
namespace {

constexpr std::chrono::seconds kBetweenRounds(3);
constexpr std::chrono::milliseconds kFirstPause(125);  // between tries of the last round; doubles with each
constexpr std::chrono::seconds kLastWait(10);
constexpr std::chrono::seconds kLastWaitInHaste(2);  // for a tracker that is failing, or under a scheduler's deadline

const char* mlflow_status(Tracker::Outcome outcome) {
  return outcome == Tracker::Outcome::Finished      ? "FINISHED"
         : outcome == Tracker::Outcome::Interrupted ? "KILLED"
                                                    : "FAILED";
}

std::string cause_of(const std::exception& error) {
  return dynamic_cast<const TrackerFault*>(&error) != nullptr ? error.what()
                                                              : "its answer, or mlflow.json, cannot be used";
}

bool is_of_kind(const std::exception& error, TrackerFault::Kind kind) {
  const auto* fault = dynamic_cast<const TrackerFault*>(&error);
  return fault != nullptr && fault->kind == kind;
}

// No round follows, so a passing fault is tried again until the deadline.
bool last_round(const fs::path& directory, std::chrono::steady_clock::time_point deadline,
                const std::function<void()>& send) {
  for (auto pause = kFirstPause;; pause *= 2) {
    try {
      send();
      return true;
    } catch (const std::exception& error) {
      if (!is_of_kind(error, TrackerFault::Kind::Passing) || std::chrono::steady_clock::now() + pause > deadline) {
        log::warning(
            "MLflow lacks some of {}: {}. The directory has it all, and --resume --mlflow then sends the rest.",
            directory.string(), cause_of(error));
        return false;
      }
    }
    std::this_thread::sleep_for(pause);
  }
}

void warn_of_unheeded_variables() {
  for (const char* name : {"MLFLOW_RUN_ID", "MLFLOW_TRACKING_AUTH", "MLFLOW_TRACKING_AWS_SIGV4",
                           "MLFLOW_TRACKING_CLIENT_CERT_PATH", "MLFLOW_TRACKING_INSECURE_TLS"}) {
    if (environment(name)) log::warning("{} is not supported, so --mlflow works as if it were unset.", name);
  }
}

}  // namespace

Tracker::Tracker(fs::path directory, std::optional<std::string> experiment)
    : client_([this] { return Clock::now() > deadline_.load(); }),
      thread_(&Tracker::mirror, this, std::move(directory), std::move(experiment)) {
  warn_of_unheeded_variables();
}

bool Tracker::finish() {
  if (!thread_.joinable()) return whole_;
  {
    const std::scoped_lock lock(mutex_);
    deadline_ = Clock::now() + (failing_ || outcome == Outcome::Interrupted ? kLastWaitInHaste : kLastWait);
  }
  woken_.notify_one();
  thread_.join();
  return whole_;
}

bool Tracker::finish_trial(const fs::path& directory, Outcome outcome) {
  const Clock::time_point deadline = Clock::now() + kLastWait;
  MlflowClient client([&] { return Clock::now() > deadline; });
  MlflowRun run(client, directory, std::nullopt);
  return last_round(directory, deadline, [&] {
    if (!run.has_ended(mlflow_status(outcome))) run.finish(mlflow_status(outcome));
  });
}

void Tracker::mirror(const fs::path& directory, const std::optional<std::string>& experiment) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);

  MlflowRun run(client_, directory, experiment);
  const auto ended = [&] { return deadline_.load() != Clock::time_point::max(); };
  while (!ended()) {
    try {
      run.catch_up();
      failing_ = false;
    } catch (const std::exception& error) {
      if (!is_of_kind(error, TrackerFault::Kind::Waiting) && !failing_.exchange(true) && !ended())
        log::warning("MLflow is not up to date: {}. Training goes on, and it is tried again.", cause_of(error));
    }
    std::unique_lock lock(mutex_);
    woken_.wait_for(lock, kBetweenRounds, ended);
  }
  whole_ = last_round(directory, deadline_, [&] { run.finish(mlflow_status(outcome)); });
}

}  // namespace finetune
