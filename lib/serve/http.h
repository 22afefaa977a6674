#pragma once

#include <c10/core/thread_pool.h>

#include "serve/access.h"
#include "serve/service.h"
#include "telemetry/http_listener.h"

namespace finetune {

class HttpServer final : private HttpHandler {
 public:
  // Takes the port.
  HttpServer(const ServeSettings& settings, Access access);

  const std::string& url() const { return url_; }
  // Answers from threads of its own. The service outlives it.
  void start(Service& service);

 private:
  void screen(const HttpRequest& request) override;
  HttpResponse answer(const HttpRequest& request) override;
  HttpResponse refuse(const HttpRequest& request, const std::exception_ptr& failure) override;

  HttpResponse answer_get(const HttpRequest& request);
  HttpResponse answer_post(const HttpRequest& request);
  HttpResponse finished(const HttpRequest& request, HttpResponse response);
  std::string render_metrics();

  Access access_;
  Service* service_ = nullptr;
  std::mutex mutex_;
  std::map<int, int64_t> responses_;  // by status
  // Parsing and tokenising take many times a body's size, so each of these does one request at a time. Small requests
  // have their own, and so never wait for large ones.
  c10::ThreadPool small_requests_{1};
  c10::ThreadPool large_requests_{1};
  HttpListener listener_;  // after all that its threads use
  std::string url_;
};

}  // namespace finetune
