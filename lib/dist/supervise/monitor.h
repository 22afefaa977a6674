#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "dist/supervise/rendezvous.h"

namespace finetune {

// Hands the outcome to our launcher, which shows it once. Without one, shows it here if `speaker`.
void report(const Outcome& outcome, bool speaker);

// A rank's line to the supervisor. Its thread keeps the heartbeat and passes stop signals both ways. When the run fails
// it ends the process, because the main thread may be deep in a computation or blocked in NCCL.
class Monitor {
 public:
  // Meets the other ranks.
  explicit Monitor(const World& world);

  int restart_count() const { return rendezvous_.answer.restart_count; }
  int store_port() const { return rendezvous_.answer.store_port; }

  void record(const std::function<void(Activity&)>& change);
  // Waits for the other ranks to finish too, and returns the run's exit code.
  int finish(int exit_code);
  // Ends the run, with this failure unless another came first.
  [[noreturn]] void fail(const Outcome& outcome);

 private:
  void watch(const std::stop_token& stop);
  std::optional<Outcome> own_failure();
  Activity activity();
  [[noreturn]] void leave(Outcome outcome, int speaker);

  World world_;
  Rendezvous rendezvous_;
  std::mutex mutex_;
  Activity activity_;
  std::optional<Outcome> failure_;
  int exit_code_ = 0;
  std::jthread thread_;
};

}  // namespace finetune
