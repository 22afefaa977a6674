#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/files.h"

namespace c10d {
class TCPStore;
}  // namespace c10d

namespace finetune {

// A c10d::TCPStore, behind a header that is quick to compile. Its calls wait without a limit: timeouts are the hub's.
class Store {
 public:
  // A client.
  Store(const std::string& address, int port);
  // The server too, on a socket that is bound already.
  Store(const std::string& address, Descriptor listener);

  void set(const std::string& key, std::string_view value);
  std::optional<std::string> find(const std::string& key);

  // A queue of messages of any size, with one writer and one reader. Pushing does not wait for the reader, and what
  // has been popped is gone from the store.
  void push(const std::string& queue, std::string_view message);
  std::string pop(const std::string& queue);

 private:
  std::shared_ptr<c10d::TCPStore> store_;
  std::map<std::string, int64_t> pushed_;  // chunks, by queue
  std::map<std::string, int64_t> popped_;
};

}  // namespace finetune
