#include "dist/supervise/protocol.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include "base/json.h"
#include "dist/supervise/awake_clock.h"
#include "dist/supervise/socket.h"

namespace finetune {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Activity, collectives, sends, receives, patience, finished, exit_code)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Outcome, code, rank, message, stopping)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Message, kind, run, host, rank, size, restart_count, store_port, stop_signal,
                                   activity, outcome)

namespace {

constexpr std::string_view kVersion = "finetune/1 ";
constexpr size_t kLongestLine = 1 << 20;
constexpr int kUnreachableMilliseconds = 7000;

}  // namespace

std::string encode(const Message& message) {
  return fmt::format("{}{}\n", kVersion, Json(message).dump(-1, ' ', false, Json::error_handler_t::replace));
}

std::optional<Message> decode(std::string_view line) {
  if (!line.starts_with(kVersion)) return std::nullopt;
  try {
    return parse_json(line.substr(kVersion.size()), "a message").get<Message>();
  } catch (const std::exception&) {
    return std::nullopt;
  }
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
  if (!read_available(socket_, unread_) || unread_.size() > kLongestLine) close();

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
