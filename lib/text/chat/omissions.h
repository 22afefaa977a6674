#pragma once

#include <mutex>
#include <set>
#include <string>

#include "text/chat/format.h"

namespace finetune::chat {

// Templates pass over what they do not know without a word. Safe to use from many threads at once.
class Omissions {
 public:
  // Lost tool calls are an InputError, since the model would learn to answer with nothing.
  // Other parts that are missing from `text` add to the warnings.
  void check(const Format& format, const Dialogue& dialogue, const std::string& text);
  std::set<std::string> warnings() const;

 private:
  void add(const Format& format, const std::string& what);

  mutable std::mutex mutex_;
  std::set<std::string> warnings_;
};

}  // namespace finetune::chat
