#include "text/tokenizer_files.h"

#include "base/json.h"

namespace finetune {

void copy_tokenizer_files(const fs::path& from, const fs::path& to, const std::optional<std::string>& chat_template) {
  for (const std::string_view file : kTokenizerFiles) {
    const bool is_template = file.find("chat_template") != std::string_view::npos;
    if (!fs::exists(from / file) || (is_template && chat_template)) continue;
    make_directories((to / file).parent_path());
    write_file(to / file, read_file(from / file));
  }
  if (chat_template) write_file(to / kChatTemplateFile, *chat_template);
}

void write_stop_ids(const fs::path& folder, const std::vector<int32_t>& ids) {
  const fs::path path = folder / "generation_config.json";
  Json settings = fs::exists(path) ? read_json(path) : Json::object();
  if (ids.size() <= settings.value("eos_token_id", Json()).size()) return;
  settings["eos_token_id"] = ids;
  write_json(path, settings);
}

}  // namespace finetune
