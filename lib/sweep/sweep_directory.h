#pragma once

#include "base/json.h"
#include "config/config.h"

namespace finetune {

// One trial's files. The sweep's processes tell each other of their progress through these alone.
struct TrialFiles {
  TrialFiles(const fs::path& sweep, size_t index);

  // Its summary, once it has run to its end.
  std::optional<OrderedJson> summary() const;
  std::optional<std::string> failure() const;
  bool settled() const { return summary() || failure(); }

  std::string name;
  fs::path run;
  fs::path config;
  fs::path log;
  fs::path error;
  fs::path claim;  // locked while a worker runs it
};

// The folder that a sweep writes, held by one sweep at a time.
class SweepDirectory {
 public:
  static constexpr int kVersion = 2;

  // `configs` are the trials'. To resume, they must be as they were; failed trials are then tried again.
  // Where the trials' seeds differ, `seed` draws the split for them all.
  SweepDirectory(const fs::path& path, std::vector<Config> configs, int64_t seed, bool resume);

  const fs::path& path() const { return path_; }
  const std::vector<TrialFiles>& trials() const { return trials_; }

 private:
  fs::path path_;
  std::optional<FileLock> lock_;
  std::vector<TrialFiles> trials_;
};

}  // namespace finetune
