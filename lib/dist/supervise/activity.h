#pragma once

#include <cstdint>
#include <map>
#include <vector>

namespace finetune {

// What a rank has begun. Comparing these shows who waits for whom, even when the waiting is done by a GPU.
struct Activity {
  int64_t collectives = 0;
  std::map<int, int64_t> sends;  // by peer
  std::map<int, int64_t> receives;
  int patience = 0;       // its live Patience objects
  bool finished = false;  // its body has returned exit_code
  int exit_code = 0;

  bool operator==(const Activity&) const = default;
};

// Whether `other` has begun a collective or a receive that `rank` has not matched.
bool owes_data(const std::vector<Activity>& ranks, int rank, int other);

// The ranks that others wait for and that wait for nobody; if they wait in a circle, all that are waited for.
std::vector<int> laggards(const std::vector<Activity>& ranks);

}  // namespace finetune
