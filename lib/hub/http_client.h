#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

// The one wrapper of libcurl. The hub and MLflow send all their requests through it.
namespace finetune::http {

struct Url {
  std::string text;
  std::string host;    // safe in messages, unlike `text`, which may hold a password
  std::string origin;  // scheme, host and port
};

// Resolves `link`, which may be relative, against `base`. Nothing unless the result is an HTTP or HTTPS URL.
std::optional<Url> parse_url(const std::string& base, const std::string& link = "");
// Percent-encodes all but letters, digits and "-._~".
std::string url_encode(const std::string& text);

// A failure that another try may not meet.
struct TransientFault : std::runtime_error {
  explicit TransientFault(const std::string& reason, std::optional<double> wait = {})
      : std::runtime_error(reason), wait_seconds(wait) {}

  std::optional<double> wait_seconds;  // if the server asked for a pause
};

// what() has libcurl's details, which may quote a proxy's URL.
struct ConnectionFault : TransientFault {
  ConnectionFault(const std::string& detail, const char* summary, bool untrusted)
      : TransientFault(detail), summary(summary), untrusted(untrusted) {}

  const char* summary;  // libcurl's fixed text for the error's code
  bool untrusted;       // the server's certificate could not be verified
};

struct Response {
  long status = 0;
  std::map<std::string, std::string> headers;  // by lower-case name
  std::string body;                            // unless a sink took it
  bool from_server = true;                     // from the client's own origin, and not from another host

  bool succeeded() const { return status >= 200 && status < 300; }
  bool redirects() const { return status >= 300 && status < 400 && headers.contains("location"); }
  std::string header(const std::string& name) const { return headers.contains(name) ? headers.at(name) : ""; }
  std::optional<int64_t> number(const std::string& name) const;
};

struct Request {
  std::string method = "GET";
  std::string url;
  std::vector<std::string> headers;
  std::string_view body;
  long seconds = 0;             // limits the whole request; 0 is no limit
  long stall_seconds = 0;       // limits connecting, and any time without a byte
  size_t most_bytes = 4 << 20;  // of Response::body
  // Takes the body of a successful response, piece by piece.
  std::function<void(const Response&, std::string_view bytes)> sink;
  // Called at least once a second. Like `sink`, it ends the request by throwing.
  std::function<void()> heartbeat;
};

struct Server {
  std::string url;
  std::optional<std::string> token;                          // a bearer token
  std::optional<std::pair<std::string, std::string>> login;  // a user and a password, used in place of the token
  std::optional<std::string> certificates;                   // a file
  std::optional<std::string> proxy_certificates;
  std::optional<std::string> certificate_folder;
};

// Sends the server's credentials only to the server's own origin, and follows no redirect. Connections stay open
// between requests. libcurl itself reads https_proxy, no_proxy and the like.
class Client {
 public:
  explicit Client(Server server);

  // Any HTTP status is a Response. A request that gets no whole response is a TransientFault.
  Response send(const Request& request);

 private:
  Server server_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

}  // namespace finetune::http
