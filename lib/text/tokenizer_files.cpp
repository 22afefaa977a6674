#include "text/tokenizer_files.h"

#include <map>

#include "base/json.h"
#include "base/sha256.h"
#include "text/jinja/value.h"
#include "text/tokenizer.h"
#include "text/tokenizers/settings.h"

namespace finetune {
namespace {

constexpr const char* kIdsFile = "new_tokens.json";

// The folder's tokenizer has been loaded before, so its form is known to be right.
std::map<std::string, int64_t> ids_by_token(const fs::path& folder) {
  const Json file = read_json(folder / "tokenizer.json");
  auto ids = file["model"]["vocab"].get<std::map<std::string, int64_t>>();
  for (const Json& token : file.value("added_tokens", Json())) ids[token["content"]] = token["id"];
  for (const tokenizers::AddedToken& token : tokenizers::Settings(folder).added_tokens) ids[token.content] = token.id;
  return ids;
}

void write_grown_files(const fs::path& model, const std::vector<std::string>& tokens, const fs::path& folder) {
  load_tokenizer(model);
  copy_tokenizer_files(model, folder, std::nullopt);
  write_file(folder / "config.json", read_tokenizer_file(model / "config.json"));
  Json file = read_json(model / "tokenizer.json");
  Json settings = tokenizers::Settings(model).config;
  std::map<std::string, int64_t> known = ids_by_token(model);
  int64_t next = 0;
  for (const auto& [token, id] : known) next = std::max(next, id + 1);
  const int64_t first_new = next;

  std::set<int64_t> ids;
  Json& added = file["added_tokens"];
  for (const std::string& token : tokens) {
    if (!known.contains(token)) known[token] = next++;
    ids.insert(known[token]);
    if (std::any_of(added.begin(), added.end(), [&](const Json& other) { return other["content"] == token; })) continue;
    Json entry = {{"content", token}, {"single_word", false}, {"lstrip", false},
                  {"rstrip", false},  {"normalized", false},  {"special", true}};
    if (settings.contains("added_tokens_decoder"))
      settings["added_tokens_decoder"][std::to_string(known[token])] = entry;
    entry["id"] = known[token];
    added.push_back(entry);
  }
  write_file(folder / "tokenizer.json", file.dump());
  write_json(folder / "tokenizer_config.json", settings);
  write_json(folder / kIdsFile, {{"ids", ids}, {"first_new", first_new}});
}

}  // namespace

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
  // llama.cpp's converter would prefer the template in tokenizer_config.json to the file.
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
      // Transformers would mark any token in these lists as special again.
      for (const char* list : {"additional_special_tokens", "extra_special_tokens"}) {
        if (!settings.contains(list) || !settings[list].is_array()) continue;
        std::erase_if(settings[list].get_ref<Json::array_t&>(), [&](const Json& token) {
          return contents.contains(token.is_object() ? token.value("content", Json()) : token);
        });
      }
    });
  }
}

GrownTokenizer add_special_tokens(const fs::path& model, const std::vector<std::string>& tokens) {
  if (tokens.empty()) return {model};
  if (!fs::exists(model / "tokenizer.json")) {
    throw InputError("{}: model_parameters.new_tokens needs a tokenizer.json. Save the tokenizer with Transformers.",
                     model.string());
  }
  Sha256 hash;
  hash.add("new tokens 1").add(dump_json(tokens)).add(read_tokenizer_file(model / "config.json"));
  for (const char* file : kTokenizerFiles)
    hash.add(fs::exists(model / file) ? sha256(read_tokenizer_file(model / file)) : "-");
  const fs::path folder = cache_directory() / "tokenizers" / hash.finish().substr(0, 32);
  if (!fs::exists(folder / kIdsFile)) {  // which is written last
    make_directories(folder);
    const FileLock lock = FileLock::acquire(folder / ".lock");
    if (!fs::exists(folder / kIdsFile)) write_grown_files(model, tokens, folder);
  }
  const Fields ids(read_json(folder / kIdsFile), folder / kIdsFile);
  return {folder, ids.get<std::vector<int64_t>>("ids"), ids.get<int64_t>("first_new")};
}

std::vector<std::string> tokens_added_to(const fs::path& model, const fs::path& grown) {
  if (!fs::exists(model / "tokenizer.json") || !fs::exists(grown / "tokenizer.json")) return {};
  for (const fs::path& folder : {model, grown}) load_tokenizer(folder);
  const std::map<std::string, int64_t> before = ids_by_token(model);
  std::vector<std::string> tokens;
  for (const Json& token : read_json(grown / "tokenizer.json").value("added_tokens", Json())) {
    if (!before.contains(token["content"])) tokens.push_back(token["content"]);
  }
  return tokens;
}

}  // namespace finetune
