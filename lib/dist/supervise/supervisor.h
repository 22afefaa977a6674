#pragma once

#include <list>
#include <optional>
#include <thread>
#include <vector>

#include "dist/launch/world.h"
#include "dist/supervise/awake_clock.h"
#include "dist/supervise/protocol.h"

namespace finetune {

// How long ranks wait for each other at the start. Loading the program takes time, however short the stall timeout.
double join_timeout(const World& world);

// A thread of rank 0 that gathers the ranks, listens to their monitors, and alone decides how the run ends. That is
// why all ranks, on all machines, give the same error and exit code.
class Supervisor {
 public:
  Supervisor(Descriptor listener, const World& world, int store_port);

 private:
  struct Peer {
    Connection connection;
    Message hello{.rank = -1};
    double heard_at = 0;
  };

  void run(const std::stop_token& stop);
  void listen();
  void handle(Peer& peer, const Message& message);
  void admit(Peer& peer, const Message& hello);
  void start_when_complete();
  void check_liveness();
  void check_progress();
  void end(Outcome outcome);
  void announce(const Outcome& outcome);

  bool started() const { return !listener_; }
  Peer* find(int rank);
  std::string name(const std::vector<int>& ranks);

  Descriptor listener_;
  World world_;
  int store_port_;
  std::list<Peer> peers_;
  std::vector<Activity> activities_;  // by rank
  AwakeClock clock_;
  double moved_at_ = 0;  // when any rank's activity last changed
  int stop_signal_ = 0;
  std::optional<Outcome> outcome_;
  std::jthread thread_;
};

}  // namespace finetune
