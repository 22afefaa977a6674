#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "track/mlflow_client.h"

namespace finetune {

// Mirrors a directory to MLflow from a thread of its own, which reads the files that training writes anyway. So
// training never waits for the tracker, and a fault of the tracker's costs a warning.
class Tracker {
 public:
  enum class Outcome { Finished, Interrupted, Failed };

  // `experiment` is --experiment_name.
  Tracker(fs::path directory, std::optional<std::string> experiment);
  Tracker(const Tracker&) = delete;
  Tracker& operator=(const Tracker&) = delete;
  ~Tracker() { finish(); }

  // Waits a bounded time for the rest to be sent, and says whether it was.
  bool finish();
  // The same for a sweep's trial that has ended, and that no tracker mirrors any more. One that MLflow has is left
  // alone.
  static bool finish_trial(const fs::path& directory, Outcome outcome);

  Outcome outcome = Outcome::Failed;  // set it before the end

 private:
  using Clock = std::chrono::steady_clock;

  void mirror(const fs::path& directory, const std::optional<std::string>& experiment);

  std::mutex mutex_;
  std::condition_variable woken_;
  std::atomic<Clock::time_point> deadline_ = Clock::time_point::max();  // until the end
  std::atomic<bool> failing_ = false;
  bool whole_ = false;
  MlflowClient client_;
  std::thread thread_;
};

}  // namespace finetune
