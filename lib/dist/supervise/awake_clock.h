#pragma once

#include <algorithm>
#include <chrono>

#include "base/stopwatch.h"

namespace finetune {

// How often the loops that watch over ranks wake up.
constexpr std::chrono::milliseconds kTick{50};

// Seconds for which the loop that reads it has been running. A job that is suspended as a whole (Ctrl-Z, a paused
// container) therefore does not wake to find its timeouts spent.
class AwakeClock {
 public:
  double now() {
    seconds_ += std::min(since_read_.seconds(), kLongestStep);
    since_read_.restart();
    return seconds_;
  }

 private:
  static constexpr double kLongestStep = 0.5;

  double seconds_ = 0;
  Stopwatch since_read_;
};

}  // namespace finetune
