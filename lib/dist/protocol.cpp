#include "dist/protocol.h"

#include <fmt/ranges.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include "base/json.h"
#include "base/log.h"
#include "dist/rank.h"

namespace finetune {
namespace {

constexpr std::string_view kVersion = "finetune/1 ";
constexpr size_t kLongestLine = 1 << 20;
constexpr int kUnreachableMilliseconds = 7000;

int64_t count(const std::map<int, int64_t>& by_peer, int peer) { return by_peer.contains(peer) ? by_peer.at(peer) : 0; }

bool holds_up(const std::vector<Activity>& ranks, int rank, int other) {
  if (ranks[rank].finished) return false;
  return ranks[other].finished || owes_data(ranks, rank, other) ||
         count(ranks[rank].receives, other) < count(ranks[other].sends, rank);
}

}  // namespace

bool owes_data(const std::vector<Activity>& ranks, int rank, int other) {
  return ranks[rank].collectives < ranks[other].collectives ||
         count(ranks[rank].sends, other) < count(ranks[other].receives, rank);
}

std::vector<int> laggards(const std::vector<Activity>& ranks) {
  const int size = static_cast<int>(ranks.size());
  std::vector<int> awaited;
  std::vector<int> causes;
  for (int rank = 0; rank < size; ++rank) {
    bool is_awaited = false;
    bool waits = false;
    for (int other = 0; other < size; ++other) {
      is_awaited |= holds_up(ranks, rank, other);
      waits |= holds_up(ranks, other, rank);
    }
    if (is_awaited) awaited.push_back(rank);
    if (is_awaited && !waits) causes.push_back(rank);
  }
  return causes.empty() ? awaited : causes;
}

Outcome failure(ExitCode code, int rank, std::string message) {
  return {.code = static_cast<int>(code), .rank = rank, .message = std::move(message)};
}

Outcome stopped_by(int signal, int rank) {
  return {.code = exit_code_for_signal(signal), .rank = rank, .message = "Stopped by " + signal_name(signal) + "."};
}

Outcome lost(int rank, const std::string& name) {
  return failure(ExitCode::MachineFailed, rank,
                 name + " was lost: its process died, or its machine cannot be reached. See that machine's log.");
}

Outcome silent(int rank, const std::string& name, double seconds) {
  return failure(ExitCode::MachineFailed, rank,
                 fmt::format("{} has stalled: its process has been stopped or frozen for {:g} s (--stall_timeout).",
                             name, seconds));
}

std::string name_ranks(const std::vector<int>& ranks) {
  return fmt::format("{} {}", ranks.size() == 1 ? "rank" : "ranks", fmt::join(ranks, ", "));
}

void show(const Outcome& outcome) {
  if (outcome.orderly()) return;
  if (log::interactive()) log::set_status_line("");
  log::write(outcome.code > exit_code_for_signal(0) ? log::Level::Info : log::Level::Error, outcome.message);
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Activity, collectives, sends, receives, pause, finished, exit_code)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Outcome, code, rank, message, stopping)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Message, kind, run, host, rank, size, restart_count, store_port, stop_signal,
                                   activity, outcome)

std::string encode(const Message& message) {
  return fmt::format("{}{}\n", kVersion, Json(message).dump(-1, ' ', false, Json::error_handler_t::replace));
}

std::optional<Message> decode(std::string_view line) try {
  if (!line.starts_with(kVersion)) return std::nullopt;
  return parse_json(line.substr(kVersion.size()), "a message").get<Message>();
} catch (const std::exception&) {
  return std::nullopt;
}

Connection::Connection(Descriptor socket) : socket_(std::move(socket)) {
  const auto set = [&](int level, int option, auto value) {
    setsockopt(socket_.get(), level, option, &value, sizeof(value));
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(SOL_SOCKET, SO_SNDTIMEO, timeval{.tv_sec = 1});
  // The kernel answers these probes for a stopped process, so they tell a dead machine from a stalled rank.
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 1);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, kUnreachableMilliseconds);
}

void Connection::send(const Message& message) const {
  const std::string line = encode(message);
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t count = TEMP_FAILURE_RETRY(::send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL));
    if (count <= 0) return;
    rest.remove_prefix(count);
  }
}

std::vector<Message> Connection::receive(bool wait) {
  pollfd readable{.fd = socket_.get(), .events = POLLIN};
  if (wait) poll(&readable, 1, kTick.count());
  std::array<char, 16384> block{};
  const ssize_t size = recv(socket_.get(), block.data(), block.size(), MSG_DONTWAIT);
  const bool ended = size == 0 || (size < 0 && errno != EAGAIN && errno != EINTR);
  if (size > 0) unread_.append(block.data(), size);
  if (ended || unread_.size() > kLongestLine) close();

  std::vector<Message> messages;
  for (size_t end = unread_.find('\n'); open() && end != std::string::npos; end = unread_.find('\n')) {
    if (auto message = decode(std::string_view(unread_).substr(0, end))) {
      messages.push_back(std::move(*message));
    } else {
      close();
    }
    unread_.erase(0, end + 1);
  }
  return messages;
}

}  // namespace finetune
