#pragma once

#include <map>

#include "base/json.h"

namespace finetune::tokenizers {

// An object's member, or null.
const Json& member(const Json& object, const char* key);

struct TemplateSource {
  std::string text;
  std::string name;  // for messages
};

// A token that is matched whole, before the rest of the text is encoded.
struct AddedToken {
  int32_t id = 0;
  std::string content;
  bool special = false;
  bool normalized = false;   // matched in the normalised text
  bool single_word = false;  // only between word boundaries
  bool lstrip = false;       // absorbs the white space before the token
  bool rstrip = false;       // absorbs the white space after the token
};

// tokenizer_config.json, special_tokens_map.json and added_tokens.json. Any of these files may be absent.
struct Settings {
  explicit Settings(const fs::path& model_folder);

  bool flag(const char* key, bool otherwise) const;
  // The chat template of that name, "default" or "tool_use", from wherever Transformers would take it.
  std::optional<TemplateSource> chat_template(const std::string& name) const;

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
