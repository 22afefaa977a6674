#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "dist/supervise/activity.h"
#include "dist/supervise/outcome.h"

// What a rank's monitor and the hub on rank 0 say to each other, a line of JSON at a time:
//
//   monitor  Hello      hub  Welcome, once all ranks have come
//   monitor  Beat       hub  Beat; the next is sent only after this answer, so nothing piles up at a stopped process
//   monitor  End        when it fails
//                       hub  End, to all: the first failure, or that all have finished
namespace finetune {

constexpr double kBeatSeconds = 0.25;

struct Message {
  enum class Kind { Hello, Welcome, Beat, End };

  Kind kind = Kind::Beat;
  // Hello
  std::string run;
  std::string host;
  int rank = 0;
  int size = 0;
  // Hello and Welcome
  int restart_count = 0;
  int store_port = 0;
  // Beat
  int stop_signal = 0;
  Activity activity;
  // End
  Outcome outcome;
};

std::string encode(const Message& message);
// Empty for anything but a message of this version.
std::optional<Message> decode(std::string_view line);

// Closes when the other process dies, and within seconds when its machine does. A stopped process keeps it open.
class Connection {
 public:
  explicit Connection(Descriptor socket);

  int descriptor() const { return socket_.get(); }
  bool open() const { return static_cast<bool>(socket_); }
  void close() { socket_ = Descriptor(); }

  // A failure to send shows in the next receive, after whatever the other end said last.
  void send(const Message& message) const;
  // The messages that have arrived, after waiting a tick for one if asked to. Nonsense closes the connection.
  std::vector<Message> receive(bool wait);

 private:
  Descriptor socket_;
  std::string unread_;
};

}  // namespace finetune
