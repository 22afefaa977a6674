#pragma once

#include <optional>
#include <string>

#include "base/files.h"

namespace finetune::hub {

// What the environment asks for, read as the huggingface_hub library reads it.
struct Settings {
  std::string endpoint;  // without a trailing slash
  fs::path cache;
  std::optional<std::string> token;
  std::optional<std::string> certificates;
  std::optional<std::string> certificate_folder;
  std::optional<std::string> offline;  // the variable that asked for it
  long lookup_seconds = 0;             // for a whole look-up
  long stall_seconds = 0;              // without a byte, in a download

  static Settings from_environment();
};

// Replaces a leading ~ with the home folder.
fs::path expand_home(const std::string& path);

}  // namespace finetune::hub
