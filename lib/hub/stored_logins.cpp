#include "hub/stored_logins.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/strings.h"

namespace finetune::hub {

StoredLogins::StoredLogins(const fs::path& file) {
  std::error_code ignored;
  if (!fs::is_regular_file(file, ignored)) return;
  Login* login = nullptr;
  for (const std::string& whole : split(read_file(file, 1, "a list of tokens"), '\n')) {
    const std::string_view line = trim(whole);
    const size_t sign = line.find_first_of("=:");
    if (line.starts_with('[')) {
      login = &logins_[std::string(line)];
    } else if (login != nullptr && sign != std::string_view::npos && line.find_first_of("#;") != 0) {
      (*login)[ascii_lower(trim(line.substr(0, sign)))] = trim(line.substr(sign + 1));
    }
  }
}

bool StoredLogins::has_oauth() const {
  return std::ranges::any_of(logins_, [](const auto& named) { return named.second.contains("refresh_token"); });
}

StoredLogins::Login* StoredLogins::find(const std::string& token) {
  for (auto& [name, login] : logins_) {
    if (login.contains("hf_token") && login["hf_token"] == token) return &login;
  }
  return nullptr;
}

std::string StoredLogins::text() const {
  std::string text;
  for (const auto& [name, login] : logins_) {
    text += name + "\n";
    for (const auto& [key, value] : login) text += fmt::format("{} = {}\n", key, value);
    text += "\n";
  }
  return text;
}

}  // namespace finetune::hub
