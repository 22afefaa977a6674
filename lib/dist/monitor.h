#pragma once

#include <functional>
#include <mutex>
#include <thread>

#include "dist/protocol.h"
#include "dist/world.h"

namespace c10d {
class TCPStore;
}

namespace finetune {

// Connects to a key-value store, whose calls wait without a limit: the supervisor has the timeouts. With a `listener`
// that is bound to `port`, this process is also the store's server.
std::shared_ptr<c10d::TCPStore> open_store(const std::string& address, int port,
                                           const Descriptor& listener = Descriptor());

// Listens on the master address. If that address is not this machine's own, as a Kubernetes service's name is not,
// listens on every interface.
Descriptor listen_for_ranks(const std::string& master_address, int port);
std::string address_of_rank_0(const World& world);

// The thread on rank 0 that admits the ranks, listens to their monitors, and alone decides how the run ends. So all
// ranks, on all machines, give the same error and exit code.
class Supervisor;
std::shared_ptr<Supervisor> start_supervisor(Descriptor listener, const World& world, int store_port);

// Hands the outcome to our launcher, which shows it once. Without a launcher, only a `speaker` shows the outcome.
void report(const Outcome& outcome, bool speaker);

// A rank's connection to the supervisor. The monitor's thread sends heartbeats and passes stop signals both ways. When
// the run fails, that thread ends the process, because the main thread may be computing or blocked in NCCL.
class Monitor {
 public:
  // Waits until all ranks have reached the supervisor, in any order. Rank 0 starts the supervisor and the store.
  explicit Monitor(World world);

  int restart_count() const { return welcome_.restart_count; }
  int store_port() const { return welcome_.store_port; }

  void record(const std::function<void(Activity&)>& change);
  // Waits for the other ranks to finish too, and returns the run's exit code.
  int finish(int exit_code);
  // Ends the run, with this failure unless another rank failed first.
  [[noreturn]] void fail(const Outcome& outcome);

 private:
  int start_servers();
  Message join_supervisor(int port);
  void watch(const std::stop_token& stop);
  [[noreturn]] void leave(Outcome outcome, int speaker);

  World world_;
  std::shared_ptr<c10d::TCPStore> store_server_;  // on rank 0
  std::shared_ptr<Supervisor> supervisor_;        // on rank 0
  Connection connection_{Descriptor()};
  Message welcome_;
  std::mutex mutex_;  // guards the activity and the failure
  Activity activity_;
  std::optional<Outcome> failure_;
  int exit_code_ = 0;
  std::jthread thread_;
};

}  // namespace finetune
