#pragma once

#include <thread>

#include "serve/service.h"

namespace httplib {
class Server;
}

namespace finetune {

// Listening beyond loopback needs a key, or --no_auth: else this is a ConfigError.
void check_access(const ServeSettings& settings);

class HttpServer {
 public:
  // Takes the port.
  explicit HttpServer(ServeSettings settings);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  std::string url() const;
  // Answers from threads of its own. The service outlives it.
  void start(Service& service);

 private:
  std::string render_metrics(Service& service);

  ServeSettings settings_;
  std::unique_ptr<httplib::Server> server_;
  int port_;
  std::mutex mutex_;
  std::map<int, int64_t> responses_;  // by status
  std::jthread thread_;
};

}  // namespace finetune
