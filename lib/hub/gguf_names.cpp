#include "hub/gguf_names.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"

namespace finetune {
namespace {

// Beside a model lie its vision projector, importance matrix and draft models.
bool is_first_file_of_a_model(const std::string& path) {
  const std::string name = fs::path(path).filename();
  const auto has = [&](const char* word) { return name.find(word) != std::string::npos; };
  return name.ends_with(".gguf") && gguf_parts_named(path).front() == path &&
         std::ranges::none_of(std::array{"mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-"}, has);
}

bool has_tag(const std::string& path, const std::string& tag) {
  const std::string text = "/" + ascii_lower(path);
  for (const char before : {'-', '.', '/'}) {
    for (const char after : {'-', '.'}) {
      if (text.find(before + ascii_lower(tag) + after) != std::string::npos) return true;
    }
  }
  return false;
}

}  // namespace

std::optional<TaggedRepo> parse_tagged_repo(const std::string& name) {
  const auto [tagged, revision] = split_hub_name(name);
  const size_t colon = tagged.find(':');
  const std::string id = tagged.substr(0, colon);
  std::error_code ignored;
  if (colon == std::string::npos || !hub::is_repo_id(id) || fs::exists(name, ignored)) return std::nullopt;
  if (id.find('/') == std::string::npos) {
    throw InputError(
        "{0}: no such file, and not a hub id like org/name:Q4_K_M. For a model of Ollama's, name the file that `ollama "
        "show --modelfile {0}` gives after FROM.",
        name);
  }
  const std::string tag = tagged.substr(colon + 1);
  if (!hub::is_etag(tag)) throw InputError("{}: a quantisation's name must follow the colon, such as Q4_K_M.", name);
  return TaggedRepo{{hub::RepoKind::Model, id, revision.value_or("main")}, tag};
}

std::vector<std::string> gguf_parts_named(const std::string& name) {
  constexpr std::string_view kEnd = "-00001-of-00003.gguf";
  if (name.size() <= kEnd.size()) return {name};
  const std::string stem = name.substr(0, name.size() - kEnd.size());
  const int count = spelled_number<int>(std::string_view(name).substr(stem.size() + kEnd.find("00003"), 5)).value_or(0);
  std::vector<std::string> parts;
  for (int part = 1; part <= count; ++part) parts.push_back(fmt::format("{}-{:05}-of-{:05}.gguf", stem, part, count));
  return std::ranges::count(parts, name) > 0 ? parts : std::vector{name};
}

std::vector<std::string> choose_gguf_files(const std::string& repo, std::vector<std::string> files,
                                           const std::string& tag) {
  std::erase_if(files, [](const std::string& path) { return !is_first_file_of_a_model(path); });
  std::ranges::sort(files);
  const auto found = std::ranges::find_if(files, [&](const std::string& path) { return has_tag(path, tag); });
  if (found != files.end()) return gguf_parts_named(*found);
  if (files.empty()) throw InputError("{} has no GGUF model. Check the name, or leave out `:{}`.", repo, tag);
  throw InputError("{} has no GGUF model tagged {}. Take a tag from one of its files: {}.", repo, tag,
                   utf8_prefix(join(files), 2000));
}

}  // namespace finetune
