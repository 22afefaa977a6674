#pragma once

#include <string>
#include <vector>

#include "base/error.h"

namespace finetune {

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

}  // namespace finetune
