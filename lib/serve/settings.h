#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace finetune {

struct ServeSettings {
  std::string host = "127.0.0.1";
  int port = 8000;
  bool no_auth = false;
  std::optional<std::string> api_key;
  std::vector<std::string> allowed_hosts;    // names in a Host header, beside this machine's own
  std::vector<std::string> allowed_origins;  // pages that may call from a browser
  int64_t max_length = 8192;                 // tokens of a prompt and its answer
  int64_t max_requests = 256;                // being answered or waiting
  int64_t batch_size = 128;                  // answers at once, for each model
  bool sees_pictures = false;                // some model does, so a request may be larger
};

}  // namespace finetune
