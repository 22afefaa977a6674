#include "generate/process_limits.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>

namespace finetune {

int64_t bytes_within_process_limits() {
  constexpr size_t kAllMappings = 0;
  constexpr size_t kDataAndStack = 5;
  std::array<int64_t, kDataAndStack + 1> pages{};
  std::ifstream usage("/proc/self/statm");
  for (int64_t& count : pages) usage >> count;
  int64_t bytes = INT64_MAX;
  for (const auto& [resource, field] : {std::pair{RLIMIT_AS, kAllMappings}, {RLIMIT_DATA, kDataAndStack}}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) == 0 && limit.rlim_cur < INT64_MAX)
      bytes = std::min(bytes, static_cast<int64_t>(limit.rlim_cur) - (pages[field] * getpagesize()));
  }
  return std::max<int64_t>(bytes, 0);
}

}  // namespace finetune
