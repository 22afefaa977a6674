#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace finetune {

enum class ExitCode { Done = 0, Bug = 1, BadConfig = 2, BadInput = 3, MachineFailed = 4, Diverged = 5 };

// A failure that the user can act on. Its message names the file, the key or row, the cause and the fix.
// Any other exception is a bug.
class Error : public std::runtime_error {
 public:
  Error(ExitCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ExitCode code() const { return code_; }

 private:
  ExitCode code_;
};

template <ExitCode Code>
struct ErrorWithCode : Error {
  template <typename... Args>
  explicit ErrorWithCode(fmt::format_string<Args...> format, Args&&... args)
      : Error(Code, fmt::format(format, std::forward<Args>(args)...)) {}
};

using ConfigError = ErrorWithCode<ExitCode::BadConfig>;       // flags or config
using InputError = ErrorWithCode<ExitCode::BadInput>;         // data or model files
using MachineError = ErrorWithCode<ExitCode::MachineFailed>;  // memory, disk, network, a lost rank
using DivergedError = ErrorWithCode<ExitCode::Diverged>;

// Guards the program's own invariants, never the user's input.
inline void ensure(bool holds, const char* invariant) {
  if (!holds) throw std::logic_error(std::string("broken invariant: ") + invariant);
}

// How a command ends after an exception.
struct Failure {
  int exit_code;
  std::string message;  // empty for a silent exit, as after a broken pipe
};

// Call inside a catch block. Every exit code that an exception causes is decided here.
Failure current_failure();

// Throws if anything that was written to standard output is lost.
void flush_output();

}  // namespace finetune
