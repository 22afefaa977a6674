#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "config/node.h"

namespace finetune {

// Collects what there is to say about a config, so that all of it is said at once.
class Findings {
 public:
  explicit Findings(std::string file) : file_(std::move(file)) {}

  // "file:line: key: message", or the flag in place of the file.
  std::string locate(const Origin& origin, std::string_view message) const;

  // Only the first error at a place is kept: later ones tend to follow from it.
  void error(const Origin& origin, std::string_view message);
  void warning(const Origin& origin, std::string_view message) { warnings_.push_back(locate(origin, message)); }
  void note(const Origin& origin, std::string_view message) { notes_.push_back(locate(origin, message)); }
  void note(std::string message) { notes_.push_back(std::move(message)); }

  // A ConfigError with every error, in the file's order.
  void throw_if_errors();

  const std::vector<std::string>& warnings() const { return warnings_; }
  const std::vector<std::string>& notes() const { return notes_; }

 private:
  std::string file_;
  std::set<std::string> faulty_places_;
  std::vector<std::pair<int, std::string>> errors_;  // with their lines
  std::vector<std::string> warnings_;
  std::vector<std::string> notes_;
};

// Where a key is written or, if it is absent, where the section that should hold it is.
Origin origin_of(const Node& root, std::string_view key);

}  // namespace finetune
