#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/tokenizers/added_tokens.h"

namespace finetune::tokenizers {

// What the small files beside a tokenizer say. Any of them may be absent.
struct Settings {
  explicit Settings(const fs::path& model_folder);

  bool flag(const char* key, bool otherwise) const;

  fs::path folder;
  Json config;                                      // tokenizer_config.json
  std::map<std::string, std::string> named_tokens;  // "eos_token" and the like
  std::vector<AddedToken> added_tokens;
};

// An entry of `added_tokens` or `added_tokens_decoder`, without its id.
AddedToken read_added_token(const Json& entry);

// The first `eos_token_id` of config.json.
std::optional<int32_t> model_eos_id(const fs::path& folder);

}  // namespace finetune::tokenizers
