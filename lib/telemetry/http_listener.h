#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <stdexcept>
#include <utility>

#include "base/files.h"

struct MHD_Connection;
struct MHD_Daemon;

namespace finetune {

// Refuses a request, with an HTTP status. `parameter` and `code` are the fields of OpenAI's errors.
struct Refusal : std::runtime_error {
  Refusal(int status, const std::string& message, std::string parameter = {}, std::string code = {})
      : std::runtime_error(message), status(status), parameter(std::move(parameter)), code(std::move(code)) {}

  int status;
  std::string parameter;
  std::string code;
};

class HttpRequest {
 public:
  using Form = std::map<std::string, std::string>;

  HttpRequest(MHD_Connection* connection, std::string method, std::string path)
      : method(std::move(method)), path(std::move(path)), connection_(connection) {}

  std::optional<std::string> header(const char* name) const;
  std::optional<std::string> parameter(const char* name) const;  // of the query
  bool has_type(std::string_view content_type) const;
  // The fields of a multipart or URL-encoded body. A broken form, or one with more fields, is a Refusal.
  Form form(size_t most_fields) const;
  bool client_has_left() const;

  std::string method;
  std::string path;
  std::string_view body;  // while the request is being answered

 private:
  MHD_Connection* connection_;
};

// The next piece of a body that is made while it is sent.
struct BodyPiece {
  enum class Then { More, End, Abort };

  std::string text;  // empty if nothing has come after a short wait
  Then then = Then::More;
};

struct HttpResponse {
  int status = 200;
  std::string content_type;
  std::string body;
  std::function<BodyPiece()> stream;  // in place of `body`; destroyed once the client has left
  std::vector<std::pair<std::string, std::string>> headers;
};

// Called from each connection's own thread, whose stack is small.
class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // Called before the body is read. If screen throws, none of the body is kept.
  virtual void screen(const HttpRequest& request) = 0;
  virtual HttpResponse answer(const HttpRequest& request) = 0;
  // Makes the response for an exception from screen or answer, or for one of the listener's own Refusals.
  virtual HttpResponse refuse(const HttpRequest& request, const std::exception_ptr& failure) = 0;
};

// An HTTP server that limits the memory and threads that clients can take. A connection has one request, and a thread
// while it lasts.
class HttpListener {
 public:
  static constexpr size_t kSmallBodyBytes = 64 << 10;

  struct Limits {
    int64_t connections;
    size_t body_bytes = 0;
    size_t large_bodies_bytes = 0;  // of all bodies above kSmallBodyBytes together
  };

  // Binds the port; 0 is any free port. A failure is a MachineError that suggests another `flag`.
  HttpListener(const std::string& address, int port, const char* flag, const Limits& limits);
  // Drops the requests that are still arriving, and gives responses a few seconds to be read.
  ~HttpListener();

  int port() const { return port_; }
  // The handler outlives the listener. Requests are answered from now on.
  void start(HttpHandler& handler);

 private:
  class Exchange;

  Limits limits_;
  Descriptor socket_;
  int port_;
  HttpHandler* handler_ = nullptr;
  MHD_Daemon* daemon_ = nullptr;
  std::atomic<size_t> large_bodies_bytes_ = 0;
  std::atomic<int64_t> answering_ = 0;  // requests that have arrived whole
};

}  // namespace finetune
