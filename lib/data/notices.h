#pragma once

#include <set>
#include <string>
#include <vector>

#include "base/log.h"

namespace finetune {

// Logs notes and warnings about the data. They are cached with the tokens, so that a later run repeats them.
class Notices {
 public:
  struct Entry {
    log::Level level;
    std::string message;
  };

  explicit Notices(bool quiet = false) : quiet_(quiet) {}

  void add(log::Level level, std::string message) {
    if (quiet_ || !said_.insert(message).second) return;
    log::write(level, message);
    entries_.push_back({level, std::move(message)});
  }

  template <typename... Args>
  void note(fmt::format_string<Args...> format, Args&&... args) {
    add(log::Level::Note, fmt::format(format, std::forward<Args>(args)...));
  }

  template <typename... Args>
  void warn(fmt::format_string<Args...> format, Args&&... args) {
    add(log::Level::Warning, fmt::format(format, std::forward<Args>(args)...));
  }

  const std::vector<Entry>& entries() const { return entries_; }

 private:
  bool quiet_;
  std::vector<Entry> entries_;
  std::set<std::string> said_;
};

}  // namespace finetune
