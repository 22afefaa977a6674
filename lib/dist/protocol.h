#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "base/stopwatch.h"

namespace finetune {

// How often the loops that watch over ranks wake up.
constexpr std::chrono::milliseconds kTick{50};

// Counts the seconds for which the loop that reads the clock has been running. A job that is suspended as a whole
// (Ctrl-Z, a paused container) therefore does not wake to find its timeouts spent.
class AwakeClock {
 public:
  double now() {
    seconds_ += std::min(since_read_.seconds(), kLongestInterval);
    since_read_.restart();
    return seconds_;
  }

 private:
  static constexpr double kLongestInterval = 0.5;

  double seconds_ = 0;
  Stopwatch since_read_;
};

// The collectives and transfers that a rank has begun. The counts show which rank waits for which, even when a GPU does
// the waiting.
struct Activity {
  int64_t collectives = 0;
  std::map<int, int64_t> sends;  // by peer
  std::map<int, int64_t> receives;
  int pause = 0;          // live StallTimeoutPause objects
  bool finished = false;  // run_rank's body has returned exit_code
  int exit_code = 0;

  bool operator==(const Activity&) const = default;
};

// Whether `other` has begun a collective or a receive that `rank` has not matched.
bool owes_data(const std::vector<Activity>& ranks, int rank, int other);

// The ranks that others wait for and that wait for no rank themselves. In a cycle, every rank that is waited for.
std::vector<int> laggards(const std::vector<Activity>& ranks);

// How a run ended.
struct Outcome {
  int code = 0;
  int rank = -1;          // the rank at fault, if any
  std::string message;    // empty when every rank's body returned
  bool stopping = false;  // a stop had been asked for, so the run is not to be restarted

  bool orderly() const { return message.empty(); }
};

Outcome failure(ExitCode code, int rank, std::string message);
Outcome stopped_by(int signal, int rank);
Outcome lost(int rank, const std::string& name);
Outcome silent(int rank, const std::string& name, double seconds);

std::string name_ranks(const std::vector<int>& ranks);  // "rank 1" or "ranks 1, 2"

// Logs the outcome's message.
void show(const Outcome& outcome);

constexpr double kBeatSeconds = 0.25;

// One line of JSON between a rank's monitor and the supervisor on rank 0.
// - Hello: a monitor joins. The supervisor answers Welcome once all ranks have joined.
// - Beat: a monitor's heartbeat, which the supervisor answers with a Beat. The monitor waits for that answer before its
//   next Beat, so that nothing piles up at a stopped process.
// - End: from a monitor, its rank has failed. From the supervisor, the first failure, or that all ranks have finished.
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
// Returns nothing for anything but a message of this version.
std::optional<Message> decode(std::string_view line);

// A socket for Messages. The connection closes when the other process dies, and within seconds when that process's
// machine dies. A stopped process keeps the connection open.
class Connection {
 public:
  explicit Connection(Descriptor socket);

  int descriptor() const { return socket_.get(); }
  bool open() const { return static_cast<bool>(socket_); }
  void close() { socket_ = Descriptor(); }

  // A failure to send shows in the next receive, after the other end's last messages.
  void send(const Message& message) const;
  // The messages that have arrived, after at most kTick if `wait`. A malformed message closes the connection.
  std::vector<Message> receive(bool wait);

 private:
  Descriptor socket_;
  std::string unread_;
};

}  // namespace finetune
