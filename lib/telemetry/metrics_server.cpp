#include "telemetry/metrics_server.h"

#include <cmath>

#include "base/error.h"
#include "base/strings.h"
#include "telemetry/socket.h"

namespace finetune {
namespace {

constexpr int64_t kMostScrapers = 256;

HttpListener listener_for(const std::string& endpoint) {
  const size_t colon = endpoint.rfind(':');
  std::string address = colon == std::string::npos ? "" : endpoint.substr(0, colon);
  if (address.starts_with('[') && address.ends_with(']')) address = address.substr(1, address.size() - 2);
  if (address.empty()) address = kLoopback;
  const auto port = spelled_number<uint16_t>(std::string_view(endpoint).substr(colon + 1));
  if (!port) throw ConfigError("--metrics_port is `{}`. Give a port from 0 to 65535, or ADDRESS:PORT.", endpoint);
  return {address, *port, "--metrics_port", {.connections = kMostScrapers}};
}

std::string escape(std::string_view text, bool quoted) {
  std::string escaped;
  for (const char character : text) {
    if (character == '\\' || character == '\n' || (quoted && character == '"')) escaped += '\\';
    escaped += character == '\n' ? 'n' : character;
  }
  return escaped;
}

std::string format_labels(const Metrics::Labels& labels) {
  std::vector<std::string> pairs;
  for (const auto& [name, value] : labels) pairs.push_back(fmt::format("{}=\"{}\"", name, escape(value, true)));
  return pairs.empty() ? "" : "{" + join(pairs, ",") + "}";
}

std::string format_value(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "+Inf" : "-Inf";
  return fmt::format("{}", value);
}

}  // namespace

void Metrics::set(const std::string& name, const std::string& help, double value, const Labels& labels) {
  const std::lock_guard lock(mutex_);
  metrics_.try_emplace(name, Metric{help}).first->second.values[labels] = value;
}

void Metrics::increment(const std::string& name, const std::string& help, const Labels& labels) {
  const std::lock_guard lock(mutex_);
  ++metrics_.try_emplace(name, Metric{help}).first->second.values[labels];
}

HttpResponse Metrics::response() {
  const std::lock_guard lock(mutex_);
  std::string text;
  for (const auto& [name, metric] : metrics_) {
    text += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, escape(metric.help, false),
                        name.ends_with("_total") ? "counter" : "gauge");
    for (const auto& [labels, value] : metric.values)
      text += fmt::format("{}{} {}\n", name, format_labels(labels), format_value(value));
  }
  return {200, "text/plain; version=0.0.4; charset=utf-8", text};
}

MetricsServer::MetricsServer(const std::string& endpoint) : listener_(listener_for(endpoint)) {
  listener_.start(*this);
}

void MetricsServer::screen(const HttpRequest& request) {
  if ((request.method != "GET" && request.method != "HEAD") || (request.path != "/" && request.path != "/metrics"))
    throw Refusal(404, "there is no such route. Use GET /metrics.");
}

HttpResponse MetricsServer::refuse(const HttpRequest& /*request*/, const std::exception_ptr& failure) try {
  std::rethrow_exception(failure);
} catch (const Refusal& refusal) {
  return {refusal.status, "text/plain", refusal.what()};
}

}  // namespace finetune
