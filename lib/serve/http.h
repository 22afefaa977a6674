#pragma once

#include <c10/core/thread_pool.h>

#include "serve/service.h"

namespace finetune {

// Decides who may call the server. Any page in the user's browser can reach a server on the user's machine or network,
// by a cross-origin request or by DNS rebinding. Without an API key, checks of Origin and Host stop such pages.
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

class HttpServer final : private HttpHandler {
 public:
  // Binds the port.
  HttpServer(const ServeSettings& settings, Access access);

  const std::string& url() const { return url_; }
  // Answers from threads of its own. The service must outlive the server.
  void start(Service& service);

 private:
  void screen(const HttpRequest& request) override;
  HttpResponse answer(const HttpRequest& request) override;
  HttpResponse refuse(const HttpRequest& request, const std::exception_ptr& failure) override;

  HttpResponse answer_get(const HttpRequest& request);
  HttpResponse answer_post(const HttpRequest& request);
  HttpResponse finished(const HttpRequest& request, HttpResponse response);

  Access access_;
  Service* service_ = nullptr;
  Metrics metrics_;
  // Parsing and tokenising take many times a body's size, so each pool runs one request at a time. Small requests have
  // their own pool, and never wait for large requests, nor for a schema to be compiled.
  c10::ThreadPool small_requests_{1};
  c10::ThreadPool large_requests_{1};
  c10::ThreadPool schema_requests_{1};
  HttpListener listener_;  // declared after every member that its threads use
  std::string url_;
};

}  // namespace finetune
