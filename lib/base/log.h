#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "base/stopwatch.h"

namespace finetune::log {

// Messages go to standard error, with control characters made visible. Every function is thread-safe.

enum class Level { Info, Note, Warning, Error };

// Drops messages below the level, and returns the previous level. Ranks other than the first keep only errors.
Level set_level(Level level);
bool enabled(Level level);
void write(Level level, std::string_view message);

// Whether standard error is a terminal.
bool interactive();
// Redraws the terminal's last line, which stays below later messages. An empty text removes it.
void set_status_line(std::string_view text);

template <typename... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::Info, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void note(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::Note, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void warning(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::Warning, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace finetune::log

namespace finetune {

// A bar with the time left on a terminal; elsewhere a plain line every few seconds and at the end.
class ProgressBar {
 public:
  // `done` is work finished earlier, which does not count towards the estimated time left.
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
