#pragma once

#include <array>
#include <set>

#include "base/files.h"

namespace finetune {

// The files beside a model's weights that say how text becomes tokens and where an answer ends.

constexpr const char* kChatTemplateFile = "chat_template.jinja";
constexpr const char* kToolTemplateFile = "additional_chat_templates/tool_use.jinja";
inline constexpr std::array kTokenizerFiles = {"generation_config.json",
                                               "tokenizer.json",
                                               "tokenizer.model",
                                               "tokenizer_config.json",
                                               "special_tokens_map.json",
                                               "added_tokens.json",
                                               "vocab.json",
                                               "merges.txt",
                                               kChatTemplateFile,
                                               "chat_template.json",
                                               kToolTemplateFile,
                                               "preprocessor_config.json",
                                               "processor_config.json",
                                               "video_preprocessor_config.json"};

// Both refuse an implausibly large file.
std::string read_tokenizer_file(const fs::path& path);
std::string read_chat_template(const fs::path& path);

// `chat_template` replaces all of the model's own templates.
void copy_tokenizer_files(const fs::path& from, const fs::path& to, const std::optional<std::string>& chat_template);

// Marks the special tokens `ids` as ordinary added tokens, so that `skip_special_tokens` keeps them. No id changes.
void make_tokens_ordinary(const fs::path& folder, const std::set<int32_t>& ids);

// A model's tokenizer, with some special tokens added.
struct GrownTokenizer {
  fs::path folder;                // holds the tokenizer's files and config.json
  std::vector<int64_t> ids;       // of the requested tokens, ascending. An existing token keeps its id
  int64_t first_new = INT64_MAX;  // new tokens are numbered from here

  int64_t vocabulary(int64_t stored) const { return ids.empty() ? stored : std::max(stored, ids.back() + 1); }
};

// The files are written once, to the cache. With no tokens, the folder is the model's own.
GrownTokenizer add_special_tokens(const fs::path& model, const std::vector<std::string>& tokens);

// The added tokens that the second folder's tokenizer.json has beyond the first's, in order.
std::vector<std::string> tokens_added_to(const fs::path& model, const fs::path& grown);

}  // namespace finetune
