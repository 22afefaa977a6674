#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/stopwatch.h"

namespace finetune {

// A bar with the time left on a terminal; elsewhere a plain line every few seconds and at the end.
class ProgressBar {
 public:
  // `done` is work finished earlier, which says nothing of the pace.
  ProgressBar(std::string label, int64_t total, int64_t done = 0);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void update(int64_t done, std::string_view detail = {});

 private:
  std::string label_;
  int64_t total_;
  int64_t done_at_start_;
  Stopwatch since_start_;
  Stopwatch since_shown_;
};

}  // namespace finetune
