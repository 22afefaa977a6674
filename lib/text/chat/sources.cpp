#include "text/chat/sources.h"

#include "text/tokenizer_files.h"
#include "text/tokenizers/steps.h"

namespace finetune::chat {
namespace {

using tokenizers::member;

// `chat_template` is one template, or a list of {"name", "template"}.
std::optional<Source> find_in_json(const Json& file, const fs::path& path, const std::string& name) {
  const auto source = [&](const Json& text) -> std::optional<Source> {
    if (!text.is_string()) return std::nullopt;
    return Source{text.get<std::string>(), "the chat template in " + path.string()};
  };
  const Json& templates = member(file, "chat_template");
  if (!templates.is_array()) return name == "default" ? source(templates) : std::nullopt;
  for (const Json& entry : templates) {
    if (member(entry, "name") == name) return source(member(entry, "template"));
  }
  return std::nullopt;
}

}  // namespace

std::optional<Source> find_source(const tokenizers::Settings& settings, const std::string& name) {
  const fs::path main_file = settings.folder / "chat_template.jinja";
  const fs::path file =
      name == "default" ? main_file : settings.folder / "additional_chat_templates" / (name + ".jinja");
  if (fs::exists(file)) return Source{read_chat_template(file), file.string()};
  if (fs::exists(main_file)) return std::nullopt;
  if (auto source = find_in_json(settings.config, settings.folder / "tokenizer_config.json", name)) return source;
  const fs::path older_file = settings.folder / "chat_template.json";
  return fs::exists(older_file) ? find_in_json(read_json(older_file), older_file, name) : std::nullopt;
}

}  // namespace finetune::chat
