#include "track/tracker.h"

#include <csignal>

#include "base/log.h"
#include "track/mlflow_run.h"

namespace finetune {
namespace {

constexpr std::chrono::seconds kBetweenRounds(3);
constexpr std::chrono::seconds kLastWait(10);
constexpr std::chrono::seconds kLastWaitInHaste(2);  // for a tracker that is failing, or under a scheduler's deadline

const char* mlflow_status(Tracker::Outcome outcome) {
  return outcome == Tracker::Outcome::Finished      ? "FINISHED"
         : outcome == Tracker::Outcome::Interrupted ? "KILLED"
                                                    : "FAILED";
}

}  // namespace

Tracker::Tracker(fs::path directory, std::string experiment)
    : client_([this] { return Clock::now() > deadline_.load(); }),
      thread_(&Tracker::mirror, this, std::move(directory), std::move(experiment)) {}

Tracker::~Tracker() {
  {
    const std::scoped_lock lock(mutex_);
    deadline_ = Clock::now() + (failing_ || outcome == Outcome::Interrupted ? kLastWaitInHaste : kLastWait);
  }
  woken_.notify_one();
  thread_.join();
}

void Tracker::mirror(const fs::path& directory, const std::string& experiment) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);

  MlflowRun run(client_, directory, experiment);
  const auto ended = [&] { return deadline_.load() != Clock::time_point::max(); };
  for (bool last = false; !last;) {
    last = ended();
    try {
      last ? run.finish(mlflow_status(outcome)) : run.catch_up();
      failing_ = false;
    } catch (const std::exception& error) {
      const auto* fault = dynamic_cast<const TrackerFault*>(&error);
      const std::string cause = fault != nullptr ? error.what() : "its answer, or mlflow.json, cannot be used";
      if (last) {
        log::warning("MLflow lacks some of {}: {}. The directory has it all, and --resume --mlflow sends the rest.",
                     directory.string(), cause);
      } else if ((fault == nullptr || fault->code != "NO_PARENT") && !failing_.exchange(true) && !ended()) {
        log::warning("MLflow is not up to date: {}. Training goes on, and it is tried again.", cause);
      }
    }
    std::unique_lock lock(mutex_);
    woken_.wait_for(lock, kBetweenRounds, ended);
  }
}

}  // namespace finetune
