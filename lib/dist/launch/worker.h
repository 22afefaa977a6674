#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "dist/launch/launcher.h"
#include "dist/supervise/protocol.h"

namespace finetune {

// A process that the launcher started. It dies with this object, and with the thread that made it.
class Worker {
 public:
  // `listener`, unless empty, is handed down.
  Worker(int rank, const std::vector<std::string>& arguments, Variables variables, const Descriptor& listener);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  int rank() const { return rank_; }
  void signal(int signal) const;
  // Takes note of what has become of the process. `now` is in seconds.
  void poll(double now);

  bool running() const { return !status_; }
  std::optional<double> stopped_since() const { return stopped_since_; }
  // Once it has ended: what it reported, and failing that, what its status tells.
  const std::optional<Outcome>& reported() const { return reported_; }
  Outcome outcome() const;

 private:
  int rank_;
  Descriptor report_;
  pid_t process_ = 0;
  std::optional<int> status_;
  std::optional<double> stopped_since_;
  std::optional<Outcome> reported_;
};

}  // namespace finetune
