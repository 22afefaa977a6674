#include "text/tokenizer_files.h"

#include "base/json.h"
#include "text/jinja/budget.h"

namespace finetune {

std::string read_tokenizer_file(const fs::path& path) { return read_file(path, 256, "a tokenizer's file"); }

std::string read_chat_template(const fs::path& path) {
  return read_file(path, jinja::kMaxSourceBytes / kMiB, "a chat template");
}

void copy_tokenizer_files(const fs::path& from, const fs::path& to, const std::optional<std::string>& chat_template) {
  for (const std::string_view file : kTokenizerFiles) {
    const bool is_template = file.find("chat_template") != std::string_view::npos;
    if (!fs::exists(from / file) || (is_template && chat_template)) continue;
    make_directories((to / file).parent_path());
    write_file(to / file, read_tokenizer_file(from / file));
  }
  if (!chat_template) return;
  write_file(to / kChatTemplateFile, *chat_template);
  // llama.cpp's converter would prefer this one to the file.
  edit_json(to / "tokenizer_config.json", [](Json& settings) { settings.erase("chat_template"); });
}

void make_tokens_ordinary(const fs::path& folder, const std::set<int32_t>& ids) {
  if (ids.empty()) return;
  std::set<Json> contents;
  const auto unmark = [&](Json& token, int32_t id) {
    if (!ids.contains(id)) return;
    token["special"] = false;
    contents.insert(token["content"]);
  };
  edit_json(folder / "tokenizer.json", [&](Json& file) {
    for (Json& token : file["added_tokens"]) unmark(token, token["id"]);
  });
  for (const char* file : {"tokenizer_config.json", "special_tokens_map.json"}) {
    edit_json(folder / file, [&](Json& settings) {
      for (const int32_t id : ids) {
        const Json::json_pointer entry(fmt::format("/added_tokens_decoder/{}", id));
        if (settings.contains(entry)) unmark(settings[entry], id);
      }
      // Transformers marks whatever these list as special again.
      for (const char* list : {"additional_special_tokens", "extra_special_tokens"}) {
        if (!settings.contains(list) || !settings[list].is_array()) continue;
        std::erase_if(settings[list].get_ref<Json::array_t&>(), [&](const Json& token) {
          return contents.contains(token.is_object() ? token.value("content", Json()) : token);
        });
      }
    });
  }
}

std::optional<std::string> configured_chat_template(const PromptConfig& prompt) {
  if (!prompt.chat) return std::nullopt;
  return prompt.chat->template_file ? read_chat_template(*prompt.chat->template_file) : prompt.chat->template_text;
}

}  // namespace finetune
