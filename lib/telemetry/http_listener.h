#pragma once

#include <atomic>
#include <exception>

#include "telemetry/http_message.h"

struct MHD_Daemon;

namespace finetune {

// Called from each connection's own thread, whose stack is small.
class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // Before the body is read. If this throws, none of the body is kept.
  virtual void screen(const HttpRequest& request) = 0;
  virtual HttpResponse answer(const HttpRequest& request) = 0;
  // For what those two throw, and for the listener's own Refusals.
  virtual HttpResponse refuse(const HttpRequest& request, const std::exception_ptr& failure) = 0;
};

// HTTP within limits on what clients can make it hold. A connection has one request, and a thread while it lasts.
class HttpListener {
 public:
  static constexpr size_t kSmallBodyBytes = 64 << 10;

  struct Limits {
    int64_t connections;
    size_t body_bytes = 0;
    size_t large_bodies_bytes = 0;  // of all that are not small, together
  };

  // Takes the port, of which 0 is a free one. A failure is a MachineError that suggests another `flag`.
  HttpListener(const std::string& address, int port, const char* flag, const Limits& limits);
  HttpListener(const HttpListener&) = delete;
  HttpListener& operator=(const HttpListener&) = delete;
  // Drops the requests that are still arriving, and gives responses a few seconds to be read.
  ~HttpListener();

  int port() const { return port_; }
  // The handler outlives the listener. If this returns, requests are being answered.
  void start(HttpHandler& handler);

 private:
  class Exchange;

  Limits limits_;
  int socket_;
  int port_;
  HttpHandler* handler_ = nullptr;
  MHD_Daemon* daemon_ = nullptr;
  std::atomic<size_t> large_bodies_bytes_ = 0;
  std::atomic<int64_t> answering_ = 0;  // requests that have arrived whole
};

}  // namespace finetune
