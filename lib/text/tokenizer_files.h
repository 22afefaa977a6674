#pragma once

#include <array>
#include <set>

#include "base/files.h"
#include "config/config.h"

// The files beside a model's weights that say how text becomes tokens and where an answer ends.
namespace finetune {

constexpr const char* kChatTemplateFile = "chat_template.jinja";
constexpr const char* kToolTemplateFile = "additional_chat_templates/tool_use.jinja";
inline constexpr std::array kTokenizerFiles = {
    "generation_config.json",  "tokenizer.json",     "tokenizer.model", "tokenizer_config.json",
    "special_tokens_map.json", "added_tokens.json",  "vocab.json",      "merges.txt",
    kChatTemplateFile,         "chat_template.json", kToolTemplateFile, "preprocessor_config.json",
    "processor_config.json"};

// Both refuse a file that is too large to be one.
std::string read_tokenizer_file(const fs::path& path);
std::string read_chat_template(const fs::path& path);

// `chat_template` takes the place of all the model's own.
void copy_tokenizer_files(const fs::path& from, const fs::path& to, const std::optional<std::string>& chat_template);

// Turns those special tokens into added ones, which have the same ids but which `skip_special_tokens` keeps.
void make_tokens_ordinary(const fs::path& folder, const std::set<int32_t>& ids);

// The chat template that the config puts in place of the model's, if any.
std::optional<std::string> configured_chat_template(const PromptConfig& prompt);

}  // namespace finetune
