#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/files.h"

namespace finetune {

// What a rank has begun. Comparing these shows who waits for whom, even when the waiting is done by a GPU.
struct Activity {
  int64_t collectives = 0;
  std::map<int, int64_t> sends;  // by peer
  std::map<int, int64_t> receives;
  int pause = 0;          // its live StallTimeoutPause objects
  bool finished = false;  // its body has returned exit_code
  int exit_code = 0;

  bool operator==(const Activity&) const = default;
};

// Whether `other` has begun a collective or a receive that `rank` has not matched.
bool owes_data(const std::vector<Activity>& ranks, int rank, int other);

// The ranks that others wait for and that wait for nobody; if they wait in a circle, all that are waited for.
std::vector<int> laggards(const std::vector<Activity>& ranks);

// How a run ended.
struct Outcome {
  int code = 0;
  int rank = -1;          // that caused it, if one did
  std::string message;    // empty when every rank's body returned
  bool stopping = false;  // a stop had been asked for, so the run is not to be restarted

  bool orderly() const { return message.empty(); }
};

Outcome failure(ExitCode code, int rank, std::string message);
Outcome stopped_by(int signal, int rank);
Outcome lost(int rank, const std::string& name);
Outcome silent(int rank, const std::string& name, double seconds);

std::string name_ranks(const std::vector<int>& ranks);  // "rank 1" or "ranks 1, 2"

// Writes the message to the log.
void show(const Outcome& outcome);

// What a rank's monitor and the supervisor on rank 0 say to each other, a line of JSON at a time:
//
//   monitor  Hello      supervisor  Welcome, once all ranks have come
//   monitor  Beat       supervisor  Beat; the next is sent only after this answer, so nothing piles up at a stopped
//   process monitor  End        when it fails
//                       supervisor  End, to all: the first failure, or that all have finished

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
