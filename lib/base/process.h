#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"

namespace finetune {

using Variables = std::map<std::string, std::string>;

// A child process. Every program that finetune runs is started here. The destructor kills a child that still runs.
class Process {
 public:
  struct Options {
    fs::path program;
    std::vector<std::string> arguments;  // all of argv
    Variables variables;                 // added to this process's environment
    std::map<int, int> descriptors;      // the child's number to ours, copied in ascending order of the child's
    // An ordinary child dies with the thread that started it, and inherits ignored signals, as under nohup.
    // An isolated child has its own session, the default action for every signal, and no open file above the highest
    // in `descriptors`. The destructor kills its whole process group.
    bool isolated = false;
  };

  // A program that cannot be started is a MachineError, whose message ends with `fix`.
  Process(Options options, std::string_view fix);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t id() const { return id_; }
  // waitpid's status, once wait() or poll() has seen the child end.
  const std::optional<int>& status() const { return status_; }
  int wait();
  // Does not block. Returns waitpid's status if the child has ended, stopped or continued since the last call.
  std::optional<int> poll();

 private:
  pid_t id_ = 0;
  bool isolated_;
  std::optional<int> status_;
};

// Calls `work` in a copy of this process, and returns its text. So `work` can change nothing here, and can be stopped
// at any point. No value if the copy crashes, throws, runs for `seconds` or allocates `bytes`. Only the calling thread
// is copied, so `work` must take no lock that another thread may hold.
std::optional<std::string> run_in_copy(const std::function<std::string()>& work, unsigned seconds, int64_t bytes);

}  // namespace finetune
