#include "telemetry/metrics_server.h"

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <cmath>
#include <list>
#include <vector>

#include "base/error.h"
#include "base/strings.h"
#include "dist/launch/environment.h"
#include "dist/supervise/awake_clock.h"
#include "dist/supervise/socket.h"

namespace finetune {
namespace {

constexpr size_t kMostClients = 64;
constexpr size_t kLongestRequest = 1 << 16;
constexpr double kClientSeconds = 10;

struct Client {
  Descriptor socket;
  std::string request;
  std::string unsent;
  Stopwatch age;

  // Neither blocks. False when the client is done with.
  bool read() { return read_available(socket, request) && request.size() < kLongestRequest; }
  bool write() {
    const ssize_t count = send(socket.get(), unsent.data(), unsent.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count < 0) return errno == EAGAIN || errno == EINTR;
    return !unsent.erase(0, count).empty();
  }
};

Descriptor listen_at(const std::string& endpoint) {
  const size_t colon = endpoint.rfind(':');
  std::string address = colon == std::string::npos ? "" : endpoint.substr(0, colon);
  if (address.starts_with('[') && address.ends_with(']')) address = address.substr(1, address.size() - 2);
  const int port = parse_integer(endpoint.substr(colon + 1), "the port in --metrics_port");
  if (port < 0 || port > kLastPort) throw ConfigError("--metrics_port is {}, but ports end at {}.", port, kLastPort);
  return listen_on(address.empty() ? kLoopback : address, port, "Choose another --metrics_port.");
}

std::string escape(std::string_view text, bool quoted) {
  std::string escaped;
  for (const char character : text) {
    if (character == '\\' || character == '\n' || (quoted && character == '"')) escaped += '\\';
    escaped += character == '\n' ? 'n' : character;
  }
  return escaped;
}

std::string format_labels(const MetricsServer::Labels& labels) {
  std::vector<std::string> pairs;
  pairs.reserve(labels.size());
  for (const auto& [name, value] : labels) pairs.push_back(fmt::format("{}=\"{}\"", name, escape(value, true)));
  return pairs.empty() ? "" : "{" + join(pairs, ",") + "}";
}

std::string format_value(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "+Inf" : "-Inf";
  return fmt::format("{}", value);
}

std::string http_response(std::string_view status, std::string_view body) {
  return fmt::format(
      "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\n"
      "Connection: close\r\n\r\n{}",
      status, body.size(), body);
}

}  // namespace

MetricsServer::MetricsServer(const std::string& endpoint)
    : listener_(listen_at(endpoint)), thread_([this](const std::stop_token& stop) { serve(stop); }) {}

int MetricsServer::port() const { return local_port(listener_); }

void MetricsServer::set(const std::string& name, const std::string& help, double value, const Labels& labels) {
  const std::lock_guard lock(mutex_);
  Gauge& gauge = gauges_[name];
  gauge.help = help;
  gauge.values[labels] = value;
}

void MetricsServer::serve(const std::stop_token& stop) {
  std::list<Client> clients;
  while (!stop.stop_requested()) {
    std::vector<pollfd> sockets{{.fd = listener_.get(), .events = POLLIN}};
    for (const Client& client : clients) {
      sockets.push_back(
          {.fd = client.socket.get(), .events = static_cast<short>(client.unsent.empty() ? POLLIN : POLLOUT)});
    }
    poll(sockets.data(), sockets.size(), kTick.count());

    clients.remove_if([&](Client& client) {
      if (client.age.seconds() > kClientSeconds) return true;
      if (!client.unsent.empty()) return !client.write();
      if (!client.read()) return true;
      if (client.request.find("\r\n\r\n") != std::string::npos) client.unsent = respond(client.request);
      return false;
    });
    if (Descriptor socket = try_accept(listener_)) clients.push_back({std::move(socket)});
    if (clients.size() > kMostClients) clients.pop_front();
  }
}

std::string MetricsServer::respond(const std::string& request) {
  for (const char* start : {"GET /metrics ", "GET /metrics?", "GET / "}) {
    if (request.starts_with(start)) return http_response("200 OK", render());
  }
  return http_response("404 Not Found", "GET /metrics\n");
}

std::string MetricsServer::render() {
  const std::lock_guard lock(mutex_);
  std::string text;
  for (const auto& [name, gauge] : gauges_) {
    text += fmt::format("# HELP {0} {1}\n# TYPE {0} gauge\n", name, escape(gauge.help, false));
    for (const auto& [labels, value] : gauge.values) {
      text += fmt::format("{}{} {}\n", name, format_labels(labels), format_value(value));
    }
  }
  return text;
}

}  // namespace finetune
