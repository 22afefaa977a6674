#include <poll.h>
#include <sys/socket.h>

#include <list>

#include "dist/monitor.h"

namespace finetune {

class Supervisor {
 public:
  Supervisor(Descriptor listener, World world, int store_port)
      : listener_(std::move(listener)),
        world_(std::move(world)),
        store_port_(store_port),
        activities_(world_.size),
        thread_([this](const std::stop_token& stop) { run(stop); }) {}

 private:
  static constexpr double kFarewellSeconds = 1;

  struct Peer {
    Connection connection;
    Message hello{.rank = -1};
    double heard_at = 0;
  };

  void run(const std::stop_token& stop) {
    while (!stop.stop_requested() && !outcome_) {
      listen();
      if (listener_) {
        start_when_complete();
      } else {
        check_liveness();
        check_progress();
      }
    }
    if (outcome_) announce(*outcome_);
  }

  void listen() {
    std::vector<pollfd> sockets{{.fd = listener_.get(), .events = POLLIN}};
    for (const Peer& peer : peers_) sockets.push_back({.fd = peer.connection.descriptor(), .events = POLLIN});
    poll(sockets.data(), sockets.size(), kTick.count());

    auto socket = sockets.begin();
    for (Peer& peer : peers_) {
      if ((++socket)->revents == 0) continue;
      for (const Message& message : peer.connection.receive(false)) handle(peer, message);
    }
    while (Descriptor newcomer{accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)})
      peers_.push_back({Connection(std::move(newcomer))});
  }

  void handle(Peer& peer, const Message& message) {
    peer.heard_at = clock_.now();
    if (peer.hello.rank < 0) {
      admit(peer, message);
    } else if (message.kind == Message::Kind::End) {
      end(message.outcome);
    } else {
      Activity& known = activities_[peer.hello.rank];
      if (known != message.activity) moved_at_ = peer.heard_at;
      known = message.activity;
      if (stop_signal_ == 0) stop_signal_ = message.stop_signal;
      peer.connection.send({.kind = Message::Kind::Beat, .stop_signal = stop_signal_});
    }
  }

  void admit(Peer& peer, const Message& hello) {
    if (hello.kind != Message::Kind::Hello || hello.run != world_.master.run || hello.rank < 0) {
      peer.connection.close();
    } else if (hello.size != world_.size || hello.rank >= world_.size) {
      end(failure(ExitCode::BadConfig, -1,
                  fmt::format("rank {} on {} expects {} ranks, but rank 0 expects {}. Give every machine the same "
                              "--nnodes and --nproc.",
                              hello.rank, hello.host, hello.size, world_.size)));
    } else if (const Peer* earlier = find(hello.rank)) {
      end(failure(
          ExitCode::BadConfig, -1,
          fmt::format("two processes, on {} and {}, claim to be rank {}. Give each machine its own --node_rank, "
                      "and each run its own --master_port.",
                      earlier->hello.host, hello.host, hello.rank)));
    } else {
      peer.hello = hello;
    }
  }

  // Until all have joined, a rank may leave and come back, because machines do not restart at the same moment.
  void start_when_complete() {
    peers_.remove_if([](const Peer& peer) { return !peer.connection.open(); });
    std::vector<int> missing;
    for (int rank = 0; rank < world_.size; ++rank) {
      if (find(rank) == nullptr) missing.push_back(rank);
    }
    if (!missing.empty() && clock_.now() > world_.join_timeout()) {
      end(failure(ExitCode::MachineFailed, missing.front(),
                  fmt::format("{} did not join within {:g} s. Start every machine with the same --master_addr and "
                              "--master_port, or raise --stall_timeout.",
                              name_ranks(missing), world_.join_timeout())));
    }
    if (!missing.empty() || outcome_) return;

    listener_ = Descriptor();
    peers_.remove_if([](const Peer& peer) { return peer.hello.rank < 0; });
    Message welcome{.kind = Message::Kind::Welcome, .store_port = store_port_};
    for (const Peer& peer : peers_) welcome.restart_count = std::max(welcome.restart_count, peer.hello.restart_count);
    moved_at_ = clock_.now();
    for (Peer& peer : peers_) {
      peer.heard_at = moved_at_;
      peer.connection.send(welcome);
    }
  }

  void check_liveness() {
    const double now = clock_.now();
    for (const Peer& peer : peers_) {
      const int rank = peer.hello.rank;
      if (!peer.connection.open()) {
        end(lost(rank, name({rank})));
      } else if (now - peer.heard_at > world_.stall_timeout + kBeatSeconds) {
        end(silent(rank, name({rank}), world_.stall_timeout));
      }
    }
  }

  void check_progress() {
    if (std::ranges::all_of(activities_, &Activity::finished)) {
      end({.code = std::ranges::max(activities_, {}, &Activity::exit_code).exit_code});
    }
    for (int rank = 0; rank < world_.size; ++rank) {
      for (int other = 0; activities_[rank].finished && other < world_.size; ++other) {
        if (!owes_data(activities_, rank, other)) continue;
        end({.code = std::max(activities_[rank].exit_code, static_cast<int>(ExitCode::Bug)),
             .rank = rank,
             .message = fmt::format("{} finished while rank {} still waits for it.", name({rank}), other)});
      }
    }

    const double now = clock_.now();
    if (std::ranges::any_of(activities_, [](const Activity& activity) { return activity.pause > 0; })) moved_at_ = now;
    if (now - moved_at_ <= world_.stall_timeout + kBeatSeconds) return;
    if (const std::vector<int> ranks = laggards(activities_); !ranks.empty()) {
      end(failure(ExitCode::MachineFailed, ranks.front(),
                  fmt::format("{} stalled, and kept the others waiting for {:g} s. If a step can rightly take that "
                              "long, raise --stall_timeout.",
                              name(ranks), world_.stall_timeout)));
    }
  }

  void end(Outcome outcome) {
    outcome.stopping = stop_signal_ != 0;
    if (!outcome_) outcome_ = std::move(outcome);
  }

  // Rank 0 is told last, because its exit ends this thread and the store.
  void announce(const Outcome& outcome) {
    const Message message{.kind = Message::Kind::End, .outcome = outcome};
    listener_ = Descriptor();
    for (const Peer& peer : peers_) {
      if (peer.hello.rank != 0) peer.connection.send(message);
    }
    const double deadline = clock_.now() + kFarewellSeconds;
    for (Peer& peer : peers_) {
      while (peer.hello.rank != 0 && peer.connection.open() && clock_.now() < deadline) peer.connection.receive(true);
    }
    if (const Peer* first = find(0)) first->connection.send(message);
  }

  Peer* find(int rank) {
    const auto found = std::ranges::find_if(
        peers_, [&](const Peer& peer) { return peer.hello.rank == rank && peer.connection.open(); });
    return found == peers_.end() ? nullptr : &*found;
  }

  std::string name(const std::vector<int>& ranks) {
    for (const Peer& peer : peers_) {
      if (!world_.single_machine() && ranks == std::vector{peer.hello.rank})
        return fmt::format("{} on {}", name_ranks(ranks), peer.hello.host);
    }
    return name_ranks(ranks);
  }

  Descriptor listener_;  // closed once all ranks have joined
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

std::shared_ptr<Supervisor> start_supervisor(Descriptor listener, const World& world, int store_port) {
  return std::make_shared<Supervisor>(std::move(listener), world, store_port);
}

}  // namespace finetune
