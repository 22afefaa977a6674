#pragma once

#include <cstdint>
#include <vector>

namespace finetune {

constexpr int64_t kUsableHostPercent = 90;  // of a machine's available memory

// A machine's memory, which all the ranks on that machine draw on.
struct Host {
  int64_t limit;  // bytes
  std::vector<int> ranks;
};

// The machine that lacks the most memory for a plan, if any does.
struct HostShortage {
  const Host* host = nullptr;
  int64_t bytes = 0;
};

// Equal machines, with consecutive ranks on each.
inline std::vector<Host> equal_hosts(int ranks, int ranks_on_each, int64_t limit) {
  std::vector<Host> hosts;
  for (int rank = 0; rank < ranks; ++rank) {
    if (rank % ranks_on_each == 0) hosts.push_back({limit});
    hosts.back().ranks.push_back(rank);
  }
  return hosts;
}

}  // namespace finetune
