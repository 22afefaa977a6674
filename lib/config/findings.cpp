#include "config/findings.h"

#include <algorithm>

#include "base/error.h"

namespace finetune {

std::string Findings::locate(const Origin& origin, std::string_view message) const {
  std::string place = origin.line > 0 ? fmt::format("{}:{}", file_, origin.line) : file_;
  if (!origin.flag.empty()) place = origin.flag;
  return fmt::format("{}: {}{}{}", place, origin.key, origin.key.empty() ? "" : ": ", message);
}

void Findings::error(const Origin& origin, std::string_view message) {
  if (faulty_places_.insert(locate(origin, "")).second) errors_.emplace_back(origin.line, locate(origin, message));
}

void Findings::throw_if_errors() {
  constexpr size_t kMostShown = 100;  // beyond this, the file is something other than a config
  if (errors_.empty()) return;
  if (errors_.size() == 1) throw ConfigError("{}", errors_[0].second);
  std::ranges::stable_sort(errors_, {}, [](const auto& error) { return error.first; });
  std::string message = fmt::format("the config has {} problems:", errors_.size());
  for (size_t i = 0; i < std::min(errors_.size(), kMostShown); ++i) message += "\n  " + errors_[i].second;
  throw ConfigError("{}{}", message, errors_.size() > kMostShown ? "\n  ..." : "");
}

Origin origin_of(const Node& root, std::string_view key) {
  std::string_view present = key;
  while (root.find(present) == nullptr) present = parent_key(present);
  Origin origin = root.find(present)->origin;
  if (present != key) origin.key = key;
  return origin;
}

}  // namespace finetune
