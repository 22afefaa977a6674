#pragma once

#include "base/process.h"
#include "dist/protocol.h"
#include "dist/world.h"

namespace finetune {

// Another process of this program, which dies with this object and with the thread that created it.
class Worker {
 public:
  // `listener`, unless empty, is inherited by the process.
  Worker(int rank, const std::vector<std::string>& arguments, Variables variables, const Descriptor& listener);

  int rank() const { return rank_; }
  void signal(int signal) const;
  // Checks whether the process has ended, stopped or continued. `now` is in seconds.
  void poll(double now);

  bool running() const { return !process_.status(); }
  std::optional<double> stopped_since() const { return stopped_since_; }
  const std::optional<Outcome>& reported() const { return reported_; }
  // Once the process has ended: the outcome that it reported, or else what its status tells.
  Outcome outcome() const;

 private:
  int rank_;
  Descriptor report_;
  Process process_;
  std::optional<double> stopped_since_;
  std::optional<Outcome> reported_;
};

// Runs this program again as the layout's workers, with `arguments` (all of argv) and `extra` added to their
// environment. Passes signals on, shows the first failure once, restarts after machine failures, and returns the exit
// code. No worker outlives the calling thread. The caller may have threads, but must hold no CUDA context, which
// would keep the workers off a GPU in exclusive-process mode. A command that runs on several ranks is written:
//
//   if (const auto world = given_world(options)) return run_rank(*world, body);
//   const Layout layout = plan_layout(options, std::max(gpus, 1));
//   return layout.needs_launcher() ? launch(layout, arguments, {}) : run_rank(World{}, body);
int launch(const Layout& layout, const std::vector<std::string>& arguments, const Variables& extra);

}  // namespace finetune
