#include "hub/cache.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"

namespace finetune::hub {
namespace {

constexpr int kListingVersion = 1;  // of both kinds

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

void write_if_possible(const fs::path& path, std::string_view content) {
  try {
    make_directories(path.parent_path());
    write_file(path, content);
  } catch (const MachineError& error) {
    log::note("The cache was not brought up to date. {}", error.what());
  }
}

// A list that is damaged, or of another version, counts as absent: the hub is asked again.
std::optional<std::vector<std::string>> read_listing(const fs::path& path) {
  if (!is_file(path)) return std::nullopt;
  Json stored =
      Json::parse(read_file(path, 256, "a list of a repository's files"), nullptr, /*allow_exceptions=*/false);
  if (!stored.is_object() || stored["format_version"] != kListingVersion || !stored["files"].is_object()) {
    return std::nullopt;
  }
  std::vector<std::string> files;
  for (const auto& file : stored["files"].items()) files.push_back(file.key());
  return files;
}

}  // namespace

RepoCache::RepoCache(const fs::path& root, const Repo& repo) {
  const std::string name = fmt::format("{}s--{}", repo.noun(), join(split(repo.id, '/'), "--"));
  folder_ = root / name;
  locks_ = root / ".locks" / name;
}

fs::path RepoCache::below(const char* part, const std::string& name) const {
  ensure(stays_inside(name), "names are checked before they reach the cache");
  return folder_ / part / name;
}

std::optional<std::string> RepoCache::commit_of(const std::string& revision) const {
  if (is_commit(revision)) return revision;
  const fs::path ref = below("refs", revision);
  if (!is_file(ref)) return std::nullopt;
  std::string commit(trim(read_file(ref, 1, "a commit's hash")));
  return is_commit(commit) ? std::optional(commit) : std::nullopt;
}

bool RepoCache::has(const std::string& commit, const std::string& file) const {
  return is_file(below("snapshots", commit + "/" + file));
}

bool RepoCache::known_absent(const std::string& commit, const std::string& file) const {
  if (is_file(below(".no_exist", commit + "/" + file))) return true;
  const auto files = listing(commit);
  return files && std::ranges::find(*files, file) == files->end();
}

std::optional<std::vector<std::string>> RepoCache::listing(const std::string& commit) const {
  if (auto files = read_listing(below("names", commit + ".json"))) return files;
  return read_listing(below("trees", commit + ".json"));
}

void RepoCache::remember_revision(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) != commit) write_if_possible(below("refs", revision), commit);
}

void RepoCache::remember_absent(const std::string& commit, const std::string& file) const {
  write_if_possible(below(".no_exist", commit + "/" + file), "");
}

void RepoCache::remember_listing(const std::string& commit, const std::vector<std::string>& files) const {
  if (listing(commit)) return;
  Json stored = {{"format_version", kListingVersion}, {"files", Json::object()}};
  for (const std::string& file : files) stored["files"][file] = Json::object();
  write_if_possible(below("names", commit + ".json"), stored.dump());
}

FileLock RepoCache::lock(const std::string& etag, const std::string& label) const {
  ensure(is_etag(etag), "etags are checked before they reach the cache");
  make_directories(locks_);
  const fs::path path = locks_ / (etag + ".lock");
  if (auto held = FileLock::try_acquire(path)) return std::move(*held);
  log::info("Waiting for another process that is downloading {}", label);
  return FileLock::acquire(path);
}

void RepoCache::link(const std::string& commit, const std::string& file, const std::string& etag) const {
  if (has(commit, file)) return;
  const fs::path path = below("snapshots", commit + "/" + file);
  make_directories(path.parent_path());
  std::error_code error;
  fs::remove(path, error);  // a link whose blob is gone
  fs::create_symlink(blob(etag).lexically_relative(path.parent_path()), path, error);
  if (error) rename_durably(blob(etag), path);  // on a file system without links, snapshots hold the files
}

}  // namespace finetune::hub
