#pragma once

#include "serve/settings.h"
#include "telemetry/http_message.h"

namespace finetune {

// Who may call. Any page that the user's browser shows can reach a server on their machine or network: from another
// origin, or by pointing its own name at the server's address. Where no key stops that, Origin and Host do.
class Access {
 public:
  // Listening beyond loopback with neither a key nor --no_auth is a ConfigError, as is a malformed name or origin.
  explicit Access(const ServeSettings& settings);

  // These throw a Refusal.
  void check_sender(const HttpRequest& request) const;
  void check_key(const HttpRequest& request) const;

  // The headers by which a browser lets a page of an allowed origin send the request and read the response.
  void add_cors_headers(const HttpRequest& request, HttpResponse& response) const;

 private:
  bool answers_to(const std::string& name) const;
  bool allows_origin(const std::string& origin) const;

  std::optional<std::string> key_hash_;
  bool on_loopback_;
  std::vector<std::string> hosts_;
  std::vector<std::string> origins_;
};

}  // namespace finetune
