#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "hub/settings.h"

namespace finetune::hub {

// A failure that another try may not meet.
struct PassingFault : std::runtime_error {
  explicit PassingFault(const std::string& reason, std::optional<double> wait = {})
      : std::runtime_error(reason), wait_seconds(wait) {}
  std::optional<double> wait_seconds;  // if the server asked for that
};

struct Response {
  long status = 0;
  std::map<std::string, std::string> headers;  // by lower-case name
  bool from_hub = true;                        // not from another host that it redirected to

  bool succeeded() const { return status >= 200 && status < 300; }
  bool redirects() const { return status >= 300 && status < 400 && headers.contains("location"); }
  std::string header(const std::string& name) const;  // empty if absent
  std::optional<int64_t> number(const std::string& name) const;
};

// Requests to the hub, by path below its endpoint. Redirects are followed here rather than by libcurl, so that the
// token goes to the endpoint's scheme, host and port only. A failed connection is a PassingFault.
class Http {
 public:
  using Sink = std::function<void(const Response&, std::string_view bytes)>;

  explicit Http(Settings settings);

  // Stops at a redirect that describes a file held on another host. The x- headers of the hub's redirects are kept.
  Response head(const std::string& path);
  // The sink sees only the body of a successful response.
  Response get(const std::string& path, int64_t first_byte, const Sink& sink);
  // Follows no redirect, so the form goes to the endpoint alone.
  Response post(const std::string& path, const std::string& form, const Sink& sink);

  // The endpoint's host, which unlike its URL holds no password.
  const std::string& host() const { return host_; }
  bool has_token() const { return settings_.token.has_value(); }
  bool token_expired() const { return settings_.token_expired; }
  std::string without_token(std::string text) const;

 private:
  Response follow(const std::string& path, int64_t first_byte, const Sink& sink);
  Response send(const std::string& url, int64_t first_byte, const Sink& sink, const std::string& form = "");
  void set_connection_options(bool downloading);

  Settings settings_;
  std::string origin_;
  std::string host_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

}  // namespace finetune::hub
