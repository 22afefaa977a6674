#pragma once

#include <optional>
#include <string>

#include "base/files.h"

namespace finetune::hub {

constexpr const char* kPublicEndpoint = "https://huggingface.co";

// What the environment asks for, read as the huggingface_hub library reads it.
struct Settings {
  std::string endpoint;  // without a trailing slash
  fs::path cache;
  std::optional<std::string> token;
  std::optional<fs::path> token_file;  // if the token is from there, and not from a variable
  bool token_expired = false;          // by the record of its login
  std::optional<std::string> certificates;
  std::optional<std::string> certificate_folder;
  std::optional<std::string> offline;  // the variable that asked for it
  long lookup_seconds = 0;             // for a whole look-up
  long stall_seconds = 0;              // without a byte, in a download

  static Settings from_environment();
};

// Nothing if the file is absent or empty.
std::optional<std::string> read_token(const fs::path& file);
// Whether it is one word of ASCII, and so safe in a header.
bool is_token(std::string_view text);

// Replaces a leading ~ with the home folder.
fs::path expand_home(const std::string& path);

}  // namespace finetune::hub
