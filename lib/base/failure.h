#pragma once

#include <string>

namespace finetune {

// How a command ends after an exception.
struct Failure {
  int exit_code;
  std::string message;  // empty if there is nothing to say, as when the reader of standard output has left
};

// For the exception that is being handled. Every exit code that an exception causes is decided here.
Failure current_failure();

// Throws if anything that was written to standard output is lost.
void flush_output();

}  // namespace finetune
