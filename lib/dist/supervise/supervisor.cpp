#include "dist/supervise/supervisor.h"

#include <poll.h>

#include <algorithm>

#include "dist/supervise/socket.h"

namespace finetune {
namespace {

constexpr double kShortestJoinTimeout = 30;
constexpr double kFarewellSeconds = 1;

}  // namespace

double join_timeout(const World& world) { return std::max(world.stall_timeout, kShortestJoinTimeout); }

Supervisor::Supervisor(Descriptor listener, const World& world, int store_port)
    : listener_(std::move(listener)),
      world_(world),
      store_port_(store_port),
      activities_(world.size),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void Supervisor::run(const std::stop_token& stop) {
  while (!stop.stop_requested() && !outcome_) {
    listen();
    if (started()) {
      check_liveness();
      check_progress();
    } else {
      start_when_complete();
    }
  }
  if (outcome_) announce(*outcome_);
}

void Supervisor::listen() {
  std::vector<pollfd> sockets{{.fd = listener_.get(), .events = POLLIN}};
  for (const Peer& peer : peers_) sockets.push_back({.fd = peer.connection.descriptor(), .events = POLLIN});
  poll(sockets.data(), sockets.size(), kTick.count());

  auto socket = sockets.begin();
  for (Peer& peer : peers_) {
    if ((++socket)->revents == 0) continue;
    for (const Message& message : peer.connection.receive(false)) handle(peer, message);
  }
  while (Descriptor newcomer = try_accept(listener_)) peers_.push_back({Connection(std::move(newcomer))});
}

void Supervisor::handle(Peer& peer, const Message& message) {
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

void Supervisor::admit(Peer& peer, const Message& hello) {
  if (hello.kind != Message::Kind::Hello || hello.run != world_.master.run || hello.rank < 0) {
    peer.connection.close();
  } else if (hello.size != world_.size || hello.rank >= world_.size) {
    end(failure(ExitCode::BadConfig, -1,
                fmt::format("rank {} on {} expects {} ranks, but rank 0 expects {}. Give every machine the same "
                            "--nnodes and --nproc.",
                            hello.rank, hello.host, hello.size, world_.size)));
  } else if (const Peer* twin = find(hello.rank)) {
    end(failure(ExitCode::BadConfig, -1,
                fmt::format("two processes, on {} and {}, claim to be rank {}. Give each machine its own --node_rank, "
                            "and each run its own --master_port.",
                            twin->hello.host, hello.host, hello.rank)));
  } else {
    peer.hello = hello;
  }
}

// Until the start a rank may leave and come back: machines do not restart in step.
void Supervisor::start_when_complete() {
  peers_.remove_if([](const Peer& peer) { return !peer.connection.open(); });
  std::vector<int> missing;
  for (int rank = 0; rank < world_.size; ++rank) {
    if (find(rank) == nullptr) missing.push_back(rank);
  }
  if (!missing.empty() && clock_.now() > join_timeout(world_)) {
    end(failure(ExitCode::MachineFailed, missing.front(),
                fmt::format("{} did not join within {:g} s. Start every machine with the same --master_addr and "
                            "--master_port, or raise --stall_timeout.",
                            name_ranks(missing), join_timeout(world_))));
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

void Supervisor::check_liveness() {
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

void Supervisor::check_progress() {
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

void Supervisor::end(Outcome outcome) {
  outcome.stopping = stop_signal_ != 0;
  if (!outcome_) outcome_ = std::move(outcome);
}

// Rank 0 hears last, since it takes this thread and the store with it.
void Supervisor::announce(const Outcome& outcome) {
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

Supervisor::Peer* Supervisor::find(int rank) {
  const auto found =
      std::ranges::find_if(peers_, [&](const Peer& peer) { return peer.hello.rank == rank && peer.connection.open(); });
  return found == peers_.end() ? nullptr : &*found;
}

std::string Supervisor::name(const std::vector<int>& ranks) {
  for (const Peer& peer : peers_) {
    if (world_.single_machine() || ranks != std::vector{peer.hello.rank}) continue;
    return fmt::format("{} on {}", name_ranks(ranks), peer.hello.host);
  }
  return name_ranks(ranks);
}

}  // namespace finetune
