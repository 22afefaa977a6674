#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/files.h"
#include "dist/launch/world.h"
#include "dist/supervise/protocol.h"
#include "dist/supervise/supervisor.h"

namespace c10d {
class TCPStore;
}

namespace finetune {

// A c10d::TCPStore, behind a header that is quick to compile. Its calls wait without a limit: timeouts are the
// supervisor's.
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

struct Rendezvous {
  std::unique_ptr<Store> store_server;     // on rank 0
  std::unique_ptr<Supervisor> supervisor;  // on rank 0
  Connection connection{Descriptor()};     // to the supervisor
  Message answer;                          // Welcome or End
};

// On the master's address. If that is not this machine's own, as a service's name is not, on every interface.
Descriptor listen_for_ranks(const std::string& master_address, int port);
std::string address_of_rank_0(const World& world);

// Waits until all ranks have reached the supervisor, which rank 0 starts. They may come in any order.
Rendezvous join_rendezvous(const World& world);

}  // namespace finetune
