#include "gguf/base.h"

#include <algorithm>

#include "base/sha256.h"
#include "base/strings.h"
#include "base/unicode.h"
#include "gguf/model.h"
#include "gguf/text_files.h"
#include "hub/gguf_names.h"
#include "hub/repository.h"

namespace finetune {
namespace {

// Part of each folder's name. A change to what a folder holds needs a new version, whose folders are made afresh.
constexpr int kFolderVersion = 1;
constexpr const char* kPointerFile = "gguf.json";

// The name shows the model's file, for messages that name the folder.
fs::path folder_for(const fs::path& file, const std::string& identity) {
  std::string stem = file.stem().string().substr(0, 64);
  std::ranges::replace_if(
      stem, [](unsigned char c) { return std::isalnum(c) == 0 && c != '-' && c != '_'; }, '_');
  const std::string hash = sha256(fmt::format("{} {}", kFolderVersion, identity));
  return cache_directory() / "gguf" / fmt::format("{}-{}", stem, hash.substr(0, 32));
}

bool is_made(const fs::path& folder) { return hub::is_file(folder / "config.json"); }

void make_folder(const fs::path& folder, const std::vector<GgufPart>& parts, GgufContents contents,
                 const std::vector<std::string>& paths) {
  make_directories(folder.parent_path());
  const FileLock lock = FileLock::acquire(folder.parent_path() / ".lock");
  if (is_made(folder)) return;
  GgufModel model(parts, std::move(contents));
  std::map<std::string, std::string> files = read_gguf_text_files(model.header, model.config);
  files["config.json"] = model.config.dump(2);
  if (!paths.empty()) files[kPointerFile] = dump_json({{"format_version", kFolderVersion}, {"files", paths}}, 2);
  Staged staged(folder);
  for (const auto& [name, content] : files) {
    make_directories((staged.path() / name).parent_path());
    write_file(staged.path() / name, content);
  }
  staged.commit();
}

// The headers are read every time, so a file that was replaced or cut short is noticed.
fs::path folder_of_files(const fs::path& first) {
  std::vector<std::string> paths = gguf_parts_named(fs::absolute(first).lexically_normal());
  std::vector<GgufPart> parts;
  for (const std::string& path : paths) {
    if (!hub::is_file(path)) {
      throw InputError("{}: this part of the split model is missing. Put all {} parts in one folder.", path,
                       paths.size());
    }
    if (unicode::valid_bytes(path) < path.size()) throw InputError("{}: the path is not UTF-8. Rename it.", path);
    parts.push_back(mapped_gguf_part(path, std::make_shared<const MappedFile>(path)));
  }
  GgufContents contents = read_gguf(parts);
  const fs::path folder = folder_for(paths.front(), contents.digest + paths.front());
  if (!is_made(folder)) make_folder(folder, parts, std::move(contents), paths);
  return folder;
}

// A commit fixes the files' content.
fs::path folder_of_headers(hub::Snapshot& snapshot, const std::string& repo, const std::vector<std::string>& names) {
  const fs::path folder = folder_for(names.front(), fmt::format("{} {} {}", repo, snapshot.commit(), names.front()));
  if (is_made(folder)) return folder;
  std::vector<GgufPart> parts;
  for (const std::string& name : names) {
    const hub::RemoteFile file = snapshot.require(name);
    parts.push_back(
        {fmt::format("{}: {}", repo, name), static_cast<uint64_t>(file.size),
         [&snapshot, file](uint64_t offset, uint64_t count) { return snapshot.read(file, offset, count); }});
  }
  make_folder(folder, parts, read_gguf(parts), {});
  return folder;
}

// The headers come first, so a model that cannot be trained is refused before its download.
LocalModel fetch_from_hub(const TaggedRepo& tagged, ModelFiles files) {
  fs::path folder;
  const LocalModel found = hub::with_snapshot(tagged.repo, [&](hub::Snapshot& snapshot) {
    const std::string& id = tagged.repo.id;
    const std::vector<std::string> names = choose_gguf_files(id, snapshot.list_known(), tagged.tag);
    if (!std::ranges::all_of(names, [&](const std::string& name) { return snapshot.cached(name); })) {
      const fs::path described = folder_of_headers(snapshot, id, names);
      if (files == ModelFiles::Description) return void(folder = described);
      for (const std::string& name : names) {
        if (!snapshot.fetch(name)) snapshot.require(name);
      }
    }
    folder = folder_of_files(snapshot.folder() / names.front());
  });
  return {folder, found.commit};
}

}  // namespace

bool has_gguf_signature(const fs::path& path) {
  return hub::is_file(path) && MappedFile(path).bytes().starts_with("GGUF");
}

LocalModel fetch_base(const std::string& name, ModelFiles files, const std::optional<std::string>& commit) {
  // Any file is taken for a GGUF file, since Ollama's have no extension.
  if (const fs::path path = hub::expand_home(name); hub::is_file(path)) return {folder_of_files(path)};
  std::optional<TaggedRepo> tagged = parse_tagged_repo(name);
  if (!tagged) return fetch_model(name, files, commit);
  if (commit) tagged->repo.revision = *commit;
  return fetch_from_hub(*tagged, files);
}

std::vector<fs::path> gguf_files_of(const fs::path& folder) {
  const fs::path path = folder / kPointerFile;
  if (!hub::is_file(path)) return {};
  const Fields pointer(read_json(path), path.string());
  if (pointer.count("format_version") != kFolderVersion)
    throw InputError("{}: another version of finetune made this folder. Name the GGUF file itself.", path.string());
  const auto names = pointer.get<std::vector<std::string>>("files");
  return {names.begin(), names.end()};
}

}  // namespace finetune
