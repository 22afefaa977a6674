#pragma once

#include <map>

#include "base/files.h"

namespace finetune::hub {

// The file `stored_tokens` of `hf auth login`: INI, with a section for each login.
class StoredLogins {
 public:
  using Login = std::map<std::string, std::string>;  // hf_token and, for OAuth, refresh_token and expires_at

  explicit StoredLogins(const fs::path& file);

  bool has_oauth() const;
  // Null if no login has that token.
  Login* find(const std::string& token);
  std::string text() const;

 private:
  std::map<std::string, Login> logins_;  // by the line that opens the section
};

}  // namespace finetune::hub
