#include <fnmatch.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <array>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "hub/repository.h"

namespace finetune {
namespace {

using hub::Snapshot;
using Names = std::vector<std::string>;

struct FilePattern {
  std::string glob;
  std::string split;  // empty if the card names no split
};
using Patterns = std::vector<FilePattern>;

struct Subset {
  std::string name;
  bool is_default = false;
  Patterns patterns;
};

struct Address {
  std::string text;
  hub::Repo repo{hub::RepoKind::Dataset};
  std::string subset;
  std::string path;  // a file, a folder or a glob
};

// Removes the text before the next slash, with that slash, and returns it.
std::string take_part(std::string_view& rest) {
  std::string part(rest.substr(0, rest.find('/')));
  rest.remove_prefix(std::min(part.size() + 1, rest.size()));
  return part;
}

// A slash in a revision is written %2F, except in the hub's own refs/convert/NAME and refs/pr/NUMBER.
std::string complete_revision(std::string revision, std::string_view& rest) {
  if (revision == "refs" && (rest.starts_with("convert/") || rest.starts_with("pr/"))) {
    for (int part = 0; part < 2; ++part) revision += "/" + take_part(rest);
  }
  for (size_t at = 0; (at = ascii_lower(revision).find("%2f")) != std::string::npos;) revision.replace(at, 3, "/");
  return revision;
}

Address parse_address(const std::string& text) {
  ensure(text.starts_with("hf://"), "only hf:// addresses are fetched");
  std::string_view rest = std::string_view(text).substr(5);
  if (rest.starts_with("datasets/")) rest.remove_prefix(9);
  while (rest.ends_with('/')) rest.remove_suffix(1);

  Address address{text};
  std::string& id = address.repo.id;
  id = take_part(rest);
  if (!rest.empty() && id.find('@') == std::string::npos) id += "/" + take_part(rest);  // old ids have no org
  if (const size_t at = id.find('@'); at != std::string::npos) {
    address.repo.revision = complete_revision(id.substr(at + 1), rest);
    id.erase(at);
  }
  if (const size_t dashes = id.find("--"); dashes != std::string::npos) {
    address.subset = id.substr(dashes + 2);
    id.erase(dashes);
  }
  address.path = rest;
  if (!hub::is_repo_id(id) || (!rest.empty() && (!hub::stays_inside(rest) || !address.subset.empty()))) {
    throw InputError("{} is not a dataset's address. Write hf://org/name[@revision][/path] or hf://org/name--subset.",
                     text);
  }
  return address;
}

// In the order in which the datasets library prefers them.
constexpr std::array kExtensions = {".parquet", ".jsonl", ".json", ".csv", ".tsv", ".ndjson", ".feather", ".arrow"};

// The index in kExtensions, or the size of kExtensions for any other file.
size_t format_of(const fs::path& file) {
  fs::path name = ascii_lower(file.string());
  if (name.extension() == ".gz") name.replace_extension();
  return std::ranges::find(kExtensions, name.extension().string()) - kExtensions.begin();
}

bool has_data_extension(const std::string& file) { return format_of(file) < kExtensions.size(); }

// Leaves out hidden files, and the JSON in which the datasets library describes a dataset.
bool is_data(const std::string& file) {
  constexpr std::array kDescriptions = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json",
                                        "config.json"};
  return has_data_extension(file) && !file.starts_with('.') && file.find("/.") == std::string::npos &&
         std::ranges::find(kDescriptions, fs::path(file).filename().string()) == kDescriptions.end();
}

// * stays within a folder; ** crosses folders, and **/ may stand for none.
bool matches(const std::string& pattern, const std::string& file) {
  const size_t deep = pattern.find("**");
  if (fnmatch(pattern.c_str(), file.c_str(), deep == std::string::npos ? FNM_PATHNAME : 0) == 0) return true;
  const size_t folders = pattern.find("**/");
  return folders != std::string::npos && fnmatch(std::string(pattern).erase(folders, 3).c_str(), file.c_str(),
                                                 pattern.rfind("**") == folders ? FNM_PATHNAME : 0) == 0;
}

std::vector<YAML::Node> one_or_many(const YAML::Node& node) {
  if (!node || node.IsNull()) return {};
  if (!node.IsSequence()) return {node};
  return {node.begin(), node.end()};
}

// data_files is a pattern, a list of them, or a list of {split, path} whose path is a pattern or a list of patterns.
Subset parse_subset(const YAML::Node& config) {
  Subset subset{config["config_name"].as<std::string>("default"), config["default"].as<bool>(false)};
  auto folder = config["data_dir"].as<std::string>("");
  if (!folder.empty() && !folder.ends_with('/')) folder += '/';
  for (const YAML::Node& entry : one_or_many(config["data_files"])) {
    for (const YAML::Node& pattern : one_or_many(entry.IsMap() ? entry["path"] : entry)) {
      subset.patterns.push_back({fs::path(folder + pattern.as<std::string>()).lexically_normal(),
                                 entry.IsMap() ? entry["split"].as<std::string>("") : ""});
    }
  }
  if (subset.patterns.empty()) subset.patterns.push_back({folder + "**"});
  return subset;
}

// The `configs` in the YAML at the top of a dataset's README.md, if any.
std::vector<Subset> read_subsets(const fs::path& card) try {
  const std::string text = read_file(card, 16, "a dataset's card");
  if (!text.starts_with("---")) return {};
  const YAML::Node header = YAML::Load(text.substr(0, text.find("\n---")));
  if (!header.IsMap()) return {};
  std::vector<Subset> subsets;
  for (const YAML::Node& config : one_or_many(header["configs"])) subsets.push_back(parse_subset(config));
  return subsets;
} catch (const YAML::Exception& error) {
  throw InputError("{}: cannot tell the dataset's subsets ({}). Name its files instead: hf://org/name/FOLDER.",
                   card.string(), error.what());
}

Patterns subset_patterns(Snapshot& snapshot, const Address& address, const Names& files) {
  std::vector<Subset> subsets;
  if (std::ranges::find(files, "README.md") != files.end()) {
    if (!snapshot.fetch("README.md")) throw InputError("{}: README.md is listed but missing.", address.text);
    subsets = read_subsets(snapshot.folder() / "README.md");
  }
  const std::string& wanted = address.subset;
  if (subsets.empty()) {
    if (wanted.empty() || wanted == "default") return {{"**"}};
    return {{wanted + "/**"}, {"*/" + wanted + "/**"}, {wanted + ".*"}, {"*/" + wanted + ".*"}};
  }
  Names names;
  for (const Subset& subset : subsets) {
    const bool is_default = subset.is_default || subset.name == "default" || subsets.size() == 1;
    if (wanted.empty() ? is_default : subset.name == wanted) return subset.patterns;
    names.push_back(subset.name);
  }
  throw InputError("{}: choose a subset, as in hf://{}--{}. The subsets are: {}.", address.text, address.repo.id,
                   names.front(), join(names));
}

template <typename Predicate>
void leave_out(std::vector<DataFile>& files, const Address& address, const char* reason, const Predicate& unwanted) {
  const auto first = std::ranges::find_if(files, unwanted);
  if (first == files.end() || std::ranges::all_of(files, unwanted)) return;
  const std::string example = first->path;
  log::note("{}: leaving out files that {}: {}, such as {}.", address.text, reason, std::erase_if(files, unwanted),
            example);
}

// Repositories hold copies: all the splits in one file, or the same rows in another format.
void leave_out_copies(std::vector<DataFile>& files, const Address& address) {
  leave_out(files, address, "are not of the training, validation or test split",
            [](const DataFile& file) { return !file.part; });
  std::map<std::optional<Part>, std::array<int64_t, kExtensions.size()>> counts;
  for (const DataFile& file : files) ++counts[file.part].at(format_of(file.path));
  leave_out(files, address, "are in another format than most", [&](const DataFile& file) {
    const auto& of_part = counts[file.part];
    return std::ranges::max_element(of_part) != of_part.begin() + format_of(file.path);
  });
}

std::vector<DataFile> matching(Names files, const Patterns& patterns, const Address& address) {
  std::erase_if(files, [](const std::string& file) { return !is_data(file); });
  if (files.empty()) {
    throw InputError(
        "{} has no JSON, CSV, Parquet or Arrow files. If a script builds it, try hf://{}@refs/convert/parquet.",
        address.text, address.repo.id);
  }
  std::ranges::sort(files);
  std::vector<DataFile> chosen;
  for (const std::string& file : files) {
    const auto pattern = std::ranges::find_if(patterns, [&](const auto& one) { return matches(one.glob, file); });
    if (pattern == patterns.end()) continue;
    chosen.push_back(pattern->split.empty() ? with_named_part(file)
                                            : DataFile{file, part_in(pattern->split), pattern->split});
  }
  if (!chosen.empty()) return chosen;
  files.resize(std::min<size_t>(files.size(), 10));
  throw InputError("{} matches no data file. Name some of the dataset's, such as: {}.", address.text, join(files));
}

// Files that the address names in full, or by a glob, are all kept.
std::vector<DataFile> choose_files(Snapshot& snapshot, const Address& address, std::optional<Part> wanted,
                                   const std::string& split) {
  const std::string& path = address.path;
  const DataFile alone = with_named_part(path);
  const bool is_glob = path.find_first_of("*?[") != std::string::npos;
  if (!is_glob && has_data_extension(path) && snapshot.fetch(path)) return {alone};  // needs no listing

  const Names names = snapshot.list();
  if (std::ranges::find(names, path) != names.end()) return {alone};
  std::vector<DataFile> files = matching(
      names, path.empty() ? subset_patterns(snapshot, address, names) : Patterns{{path}, {path + "/**"}}, address);
  if (!split.empty()) keep_split(files, split, address.text);
  if (!is_glob) leave_out_copies(files, address);
  if (!is_glob && wanted && split.empty()) keep_part(files, *wanted, address.text);
  return files;
}

}  // namespace

std::optional<Part> part_called(std::string_view word) {
  const std::string name = ascii_lower(word);
  if (name == "train" || name == "training") return Part::Training;
  if (name == "validation" || name == "valid" || name == "val" || name == "dev") return Part::Validation;
  if (name == "test" || name == "testing" || name == "eval" || name == "evaluation") return Part::Test;
  return std::nullopt;
}

std::optional<Part> part_in(std::string_view name) {
  std::string words(name);
  std::ranges::replace_if(
      words, [](uint8_t letter) { return std::isalpha(letter) == 0; }, ' ');
  for (const std::string& word : split(words, ' ')) {
    if (const auto part = part_called(word)) return part;
  }
  return std::nullopt;
}

DataFile with_named_part(const fs::path& path) {
  const std::optional<Part> part = part_in(path.filename().string());
  return {path, part ? part : part_in(path.parent_path().filename().string())};
}

void keep_split(std::vector<DataFile>& files, const std::string& name, std::string_view source) {
  const std::optional<Part> part = part_called(name);
  const auto is_named = [&](const DataFile& file) {
    if (!file.split.empty()) return file.split == name;
    const std::string own = file.path.filename();
    return own.starts_with(name + "-") || own.starts_with(name + ".") || file.path.parent_path().filename() == name;
  };
  const auto is_of_part = [&](const DataFile& file) { return part && file.split.empty() && file.part == part; };
  const bool undivided = files.size() == 1 || std::ranges::all_of(files, [](const DataFile& file) {
                           return !file.part && file.split.empty();
                         });
  if (std::ranges::any_of(files, is_named)) {
    std::erase_if(files, std::not_fn(is_named));
  } else if (std::ranges::any_of(files, is_of_part)) {
    std::erase_if(files, std::not_fn(is_of_part));
  } else if (!undivided || part != Part::Training || files[0].part.value_or(Part::Training) != Part::Training) {
    std::set<std::string> names;
    for (const DataFile& file : files) {
      if (names.size() < 10) names.insert(file.split.empty() ? file.path.filename().string() : file.split);
    }
    throw InputError("{} has no split '{}'. Choose from: {}.", source, name, join({names.begin(), names.end()}));
  }
}

void keep_part(std::vector<DataFile>& files, Part wanted, std::string_view source) {
  const auto named = std::ranges::find_if(files, [](const DataFile& file) { return file.part.has_value(); });
  const auto differs = [&](const DataFile& file) { return file.part && file.part != named->part; };
  if (std::ranges::none_of(files, differs)) return;
  const char* name = std::array{"training", "validation", "test"}.at(static_cast<size_t>(wanted));
  if (std::ranges::count(files, wanted, &DataFile::part) == 0) {
    throw InputError("{} has several splits, but none for {}. Name the files to use, such as {}.", source, name,
                     named->path.string());
  }
  const size_t others = std::erase_if(files, [&](const DataFile& file) { return file.part != wanted; });
  log::note("{}: using the {} split, and leaving out other files: {}.", source, name, others);
}

std::vector<DataFile> fetch_dataset(const std::string& address, std::optional<Part> wanted, const std::string& split) {
  const Address parsed = parse_address(address);
  std::vector<DataFile> result;
  hub::with_snapshot(parsed.repo, [&](Snapshot& snapshot) {
    std::vector<DataFile> chosen = choose_files(snapshot, parsed, wanted, split);
    for (DataFile& file : chosen) {
      fs::path& path = file.path;
      if (!snapshot.fetch(path))
        throw InputError("{}: {} is listed but missing. Try again later.", address, path.string());
      path = snapshot.folder() / path;
    }
    result = std::move(chosen);
  });
  return result;
}

}  // namespace finetune
