#include "text/tokenizers/settings.h"

#include "base/strings.h"
#include "text/tokenizer_files.h"

namespace finetune::tokenizers {
namespace {

Json read_object(const fs::path& path) {
  if (!fs::exists(path)) return Json::object();
  Json content = read_json(path);
  if (!content.is_object()) throw InputError("{}: not a JSON object. Fetch the file again.", path.string());
  return content;
}

int32_t read_id(const std::string& digits, const fs::path& path) {
  if (const int32_t id = spelled_number<int32_t>(digits).value_or(-1); id >= 0) return id;
  throw InputError("{}: {} is not a token id. Repair the file or fetch it again.", path.string(), digits);
}

// Each "*_token" key holds a string, an object with `content`, or null.
void add_named_tokens(const Json& file, std::map<std::string, std::string>& tokens) {
  for (const auto& [key, value] : file.get_ref<const Json::object_t&>()) {
    const Json& content = value.is_object() ? member(value, "content") : value;
    if (key.ends_with("_token") && content.is_string()) tokens.try_emplace(key, content.get<std::string>());
  }
}

std::vector<AddedToken> read_decoder_table(const Json& table, const fs::path& path) try {
  std::vector<AddedToken> tokens;
  for (const auto& [id, entry] : table.get_ref<const Json::object_t&>()) {
    tokens.push_back(read_added_token(entry));
    tokens.back().id = read_id(id, path);
  }
  return tokens;
} catch (const Json::exception& error) {
  throw InputError("{}: added_tokens_decoder is malformed ({}). Fetch the file again.", path.string(), error.what());
}

// Older folders list bare tokens in added_tokens.json, and say elsewhere which are special.
std::vector<AddedToken> read_bare_tokens(const Settings& settings, const Json& token_map) {
  const auto is_special = [&](const std::string& content) {
    const auto lists = [&](const Json& file) {
      const Json& list = member(file, "additional_special_tokens");
      return std::any_of(list.begin(), list.end(),
                         [&](const Json& entry) { return entry == content || member(entry, "content") == content; });
    };
    return lists(settings.config) || lists(token_map) ||
           std::ranges::any_of(settings.named_tokens, [&](const auto& named) { return named.second == content; });
  };
  const fs::path path = settings.folder / "added_tokens.json";
  const Json ids = read_object(path);
  std::vector<AddedToken> tokens;
  for (const auto& [content, id] : ids.get_ref<const Json::object_t&>())
    tokens.push_back({.id = read_id(id.dump(), path), .content = content, .special = is_special(content)});
  return tokens;
}

// `chat_template` is one template, or a list of {"name", "template"}.
std::optional<TemplateSource> find_in_json(const Json& file, const fs::path& path, const std::string& name) {
  const auto source = [&](const Json& text) -> std::optional<TemplateSource> {
    if (!text.is_string()) return std::nullopt;
    return TemplateSource{text.get<std::string>(), "the chat template in " + path.string()};
  };
  const Json& templates = member(file, "chat_template");
  if (!templates.is_array()) return name == "default" ? source(templates) : std::nullopt;
  for (const Json& entry : templates) {
    if (member(entry, "name") == name) return source(member(entry, "template"));
  }
  return std::nullopt;
}

}  // namespace

const Json& member(const Json& object, const char* key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

Settings::Settings(const fs::path& model_folder)
    : folder(model_folder), config(read_object(model_folder / "tokenizer_config.json")) {
  const Json token_map = read_object(folder / "special_tokens_map.json");
  add_named_tokens(config, named_tokens);
  add_named_tokens(token_map, named_tokens);
  const Json& table = member(config, "added_tokens_decoder");
  added_tokens = table.is_null() ? read_bare_tokens(*this, token_map)
                                 : read_decoder_table(table, folder / "tokenizer_config.json");
}

bool Settings::flag(const char* key, bool otherwise) const {
  const Json& value = member(config, key);
  if (value.is_null()) return otherwise;
  if (value.is_boolean()) return value.get<bool>();
  throw InputError("{}: {} must be true or false.", (folder / "tokenizer_config.json").string(), key);
}

std::optional<TemplateSource> Settings::chat_template(const std::string& name) const {
  const fs::path main_file = folder / kChatTemplateFile;
  const fs::path file = name == "default" ? main_file : folder / "additional_chat_templates" / (name + ".jinja");
  if (fs::exists(file)) return TemplateSource{read_chat_template(file), file.string()};
  if (fs::exists(main_file)) return std::nullopt;
  if (auto source = find_in_json(config, folder / "tokenizer_config.json", name)) return source;
  const fs::path older_file = folder / "chat_template.json";
  return fs::exists(older_file) ? find_in_json(read_json(older_file), older_file, name) : std::nullopt;
}

AddedToken read_added_token(const Json& entry) {
  const bool special = entry.value("special", false);
  return {.content = entry.at("content").get<std::string>(),
          .special = special,
          .normalized = entry.value("normalized", !special),
          .single_word = entry.value("single_word", false),
          .lstrip = entry.value("lstrip", false),
          .rstrip = entry.value("rstrip", false)};
}

std::optional<int32_t> model_eos_id(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  const Json config = read_object(path);
  const Json& ids = member(config, "eos_token_id");
  if (ids.empty()) return std::nullopt;
  return read_id(ids.front().dump(), path);
}

}  // namespace finetune::tokenizers
