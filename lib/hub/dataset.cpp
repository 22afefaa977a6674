#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/strings.h"
#include "hub/dataset_card.h"
#include "hub/hub.h"
#include "hub/snapshot.h"

namespace finetune {
namespace {

using hub::Snapshot;
using Names = std::vector<std::string>;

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

// A slash in a revision is written %2F, but for the hub's own refs/convert/NAME and refs/pr/NUMBER.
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

bool has_data_extension(const std::string& file) {
  constexpr std::array kExtensions = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".feather"};
  fs::path name = ascii_lower(file);
  if (name.extension() == ".gz") name.replace_extension();
  return std::ranges::find(kExtensions, name.extension().string()) != kExtensions.end();
}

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

Names subset_patterns(Snapshot& snapshot, const Address& address, const Names& files) {
  std::vector<hub::Subset> subsets;
  if (std::ranges::find(files, "README.md") != files.end()) {
    if (!snapshot.fetch("README.md")) throw InputError("{}: README.md is listed but missing.", address.text);
    subsets = hub::read_subsets(snapshot.folder() / "README.md");
  }
  const std::string& wanted = address.subset;
  if (subsets.empty()) {
    if (wanted.empty() || wanted == "default") return {"**"};
    return {wanted + "/**", "*/" + wanted + "/**", wanted + ".*", "*/" + wanted + ".*"};
  }
  Names names;
  for (const hub::Subset& subset : subsets) {
    const bool is_default = subset.is_default || subset.name == "default" || subsets.size() == 1;
    if (wanted.empty() ? is_default : subset.name == wanted) return subset.patterns;
    names.push_back(subset.name);
  }
  throw InputError("{}: choose a subset, as in hf://{}--{}. It has: {}.", address.text, address.repo.id, names.front(),
                   join(names));
}

Names choose_files(Snapshot& snapshot, const Address& address) {
  // A file that is named in full needs no listing.
  const bool is_glob = address.path.find_first_of("*?[") != std::string::npos;
  if (!is_glob && has_data_extension(address.path) && snapshot.fetch(address.path)) return {address.path};

  Names files = snapshot.list();
  if (std::ranges::find(files, address.path) != files.end()) return {address.path};
  const Names patterns =
      address.path.empty() ? subset_patterns(snapshot, address, files) : Names{address.path, address.path + "/**"};
  std::erase_if(files, [](const std::string& file) { return !is_data(file); });
  if (files.empty()) {
    throw InputError(
        "{} has no JSON, CSV, Parquet or Arrow files. If a script builds it, try hf://{}@refs/convert/parquet.",
        address.text, address.repo.id);
  }
  std::ranges::sort(files);
  Names chosen;
  std::ranges::copy_if(files, std::back_inserter(chosen), [&](const std::string& file) {
    return std::ranges::any_of(patterns, [&](const std::string& pattern) { return matches(pattern, file); });
  });
  if (chosen.empty()) {
    files.resize(std::min<size_t>(files.size(), 10));
    throw InputError("{} matches no data file. Name some of the dataset's, such as: {}.", address.text, join(files));
  }
  return chosen;
}

}  // namespace

std::vector<fs::path> fetch_dataset(const std::string& address) {
  const Address parsed = parse_address(address);
  std::vector<fs::path> result;
  hub::with_snapshot(parsed.repo, [&](Snapshot& snapshot) {
    std::vector<fs::path> paths;
    for (const std::string& file : choose_files(snapshot, parsed)) {
      if (!snapshot.fetch(file)) throw InputError("{}: {} is listed but missing. Try again later.", address, file);
      paths.push_back(snapshot.folder() / file);
    }
    result = std::move(paths);
  });
  return result;
}

}  // namespace finetune
