#include "base/resources.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <fstream>
#include <limits>
#include <mutex>
#include <thread>

#include "base/strings.h"

namespace finetune {
namespace {

// The numbers at the start of a file; "max" or a missing file gives none.
std::vector<int64_t> leading_numbers(const fs::path& path) {
  std::ifstream file(path);
  std::vector<int64_t> numbers;
  for (int64_t number = 0; file >> number;) numbers.push_back(number);
  return numbers;
}

// The number after `key` in a file of "key number" lines.
std::optional<int64_t> keyed_number(const fs::path& path, std::string_view key) {
  std::ifstream file(path);
  int64_t number = 0;
  for (std::string word; file >> word;) {
    if (word == key && file >> number) return number;
  }
  return std::nullopt;
}

// This process's control groups and their ancestors, any of which may hold a limit; versions 1 and 2 alike.
std::vector<fs::path> control_groups(const fs::path& root) {
  std::vector<fs::path> groups;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields = split(line, ':');  // id, controllers, path
    if (fields.size() < 3) continue;
    fs::path group = root / "sys/fs/cgroup" / fields[1];
    groups.push_back(group);
    for (const fs::path& part : fs::path(fields[2]).relative_path()) groups.push_back(group /= part);
  }
  return groups;
}

}  // namespace

int usable_cores(const fs::path& root) {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
  for (const fs::path& group : control_groups(root)) {
    std::vector<int64_t> share = leading_numbers(group / "cpu.max");  // quota, period
    for (const char* name : {"cpu.cfs_quota_us", "cpu.cfs_period_us"}) {
      for (const int64_t number : leading_numbers(group / name)) share.push_back(number);
    }
    if (share.size() == 2 && share[0] > 0 && share[1] > 0) cores = std::min(cores, (share[0] - 1) / share[1] + 1);
  }
  return static_cast<int>(cores);
}

int64_t available_memory(const fs::path& root) {
  const auto kibibytes = keyed_number(root / "proc/meminfo", "MemAvailable:");
  int64_t bytes = kibibytes ? *kibibytes * 1024 : std::numeric_limits<int64_t>::max();
  for (const fs::path& group : control_groups(root)) {
    // Cached files count against the limit too, but are given up on demand.
    const fs::path statistics = group / "memory.stat";
    const int64_t used = keyed_number(statistics, "anon").value_or(keyed_number(statistics, "total_rss").value_or(0));
    for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
      for (const int64_t limit : leading_numbers(group / name)) bytes = std::min(bytes, limit - used);
    }
  }
  return std::max<int64_t>(bytes, 0);
}

int64_t peak_resident_memory() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

void parallel_for(size_t count, const std::function<void(size_t)>& task) {
  std::atomic<size_t> next = 0;
  std::atomic<size_t> first_failed = count;
  std::exception_ptr failure;
  std::mutex failure_mutex;
  const auto work = [&] {
    for (size_t index = next++; index < first_failed; index = next++) {
      try {
        task(index);
      } catch (...) {
        const std::lock_guard lock(failure_mutex);
        if (index < first_failed) {
          first_failed = index;
          failure = std::current_exception();
        }
      }
    }
  };
  {
    const size_t threads = std::min<size_t>(usable_cores(), count);
    std::vector<std::jthread> others;
    for (size_t i = 1; i < threads; ++i) others.emplace_back(work);
    work();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace finetune
