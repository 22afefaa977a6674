#include <algorithm>

#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "hub/repository.h"

namespace finetune::hub {
namespace {

bool is_word(std::string_view text, size_t longest) {
  constexpr std::string_view kPlain = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._";
  return !text.empty() && text.size() <= longest && text[0] != '.' &&
         text.find_first_not_of(kPlain) == std::string::npos;
}

constexpr int kListingVersion = 1;  // of both kinds of list

// For records that only save later requests, so a read-only cache is no error.
void write_if_possible(const fs::path& path, std::string_view content) try {
  make_directories(path.parent_path());
  write_file(path, content);
} catch (const MachineError& error) {
  log::note("The cache was not brought up to date. {}", error.what());
}

}  // namespace

bool is_repo_id(std::string_view text) {
  const auto parts = split(text, '/');
  return parts.size() <= 2 && text.find("--") == std::string_view::npos && text.find("..") == std::string_view::npos &&
         std::ranges::all_of(parts, [](const std::string& part) { return is_word(part, 96); });
}

bool is_hexadecimal(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool is_commit(std::string_view text) { return is_hexadecimal(text, 40); }

bool is_etag(std::string_view text) { return is_word(text, 128); }

bool stays_inside(std::string_view path) {
  return std::ranges::none_of(path, [](unsigned char letter) { return letter < ' '; }) &&
         std::ranges::none_of(split(path, '/'), [](const std::string& part) {
           return part.empty() || part == "." || part == ".." || part.size() > 255;
         });
}

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

Snapshot::Snapshot(const fs::path& cache, Repo repo, Remote* remote)
    : repo_(std::move(repo)),
      remote_(remote),
      root_(cache / fmt::format("{}s--{}", repo_.noun(), join(split(repo_.id, '/'), "--"))),
      revision_(remote != nullptr ? repo_.revision : cached_commit()) {}

fs::path Snapshot::below(const char* part, const std::string& name) const {
  ensure(stays_inside(name), "names are checked before they reach the cache");
  return root_ / part / name;
}

// Empty if the cache does not know the revision.
std::string Snapshot::cached_commit() const {
  if (is_commit(repo_.revision)) return repo_.revision;
  const fs::path ref = below("refs", repo_.revision);
  const std::string commit(is_file(ref) ? trim(read_file(ref, 1, "a commit's hash")) : "");
  return is_commit(commit) ? commit : "";
}

void Snapshot::remember_revision() const {
  if (cached_commit() != revision_) write_if_possible(below("refs", repo_.revision), revision_);
}

bool Snapshot::cached(const std::string& file) const {
  if (stays_inside(file)) return is_commit(revision_) && is_file(folder() / file);
  throw InputError("{} names the file '{}', which would lie outside its folder. Do not use this {}.", repo_.id, file,
                   repo_.noun());
}

// A list that is damaged, or of another version, counts as absent: the hub is asked again.
std::optional<std::vector<std::string>> Snapshot::cached_listing() const {
  if (!is_commit(revision_)) return std::nullopt;
  for (const char* part : {"names", "trees"}) {
    const fs::path path = below(part, revision_ + ".json");
    if (!is_file(path)) continue;
    Json stored =
        Json::parse(read_file(path, 256, "a list of a repository's files"), nullptr, /*allow_exceptions=*/false);
    if (!stored.is_object() || stored["format_version"] != kListingVersion || !stored["files"].is_object()) continue;
    std::vector<std::string> files;
    for (const auto& file : stored["files"].items()) files.push_back(file.key());
    return files;
  }
  return std::nullopt;
}

std::vector<std::string> Snapshot::list() {
  if (auto files = cached_listing()) return std::move(*files);
  if (remote_ == nullptr) {  // the cached folder may hold only some of the shards, so its contents are no listing
    doubtful_.emplace_back("the list of files");
    throw InputError("{}: the list of files is not in the cache.", repo_.id);
  }
  Listing listing = remote_->list(revision_);
  revision_ = listing.commit;
  Json stored = {{"format_version", kListingVersion}, {"files", Json::object()}};
  for (const std::string& file : listing.files) stored["files"][file] = Json::object();
  if (!cached_listing()) write_if_possible(below("names", revision_ + ".json"), stored.dump());
  return std::move(listing.files);
}

std::vector<std::string> Snapshot::list_known() {
  if (remote_ != nullptr || cached_listing() || !fs::is_directory(folder())) return list();
  doubtful_.emplace_back("the list of files");
  std::vector<std::string> files;
  for (const auto& entry : fs::recursive_directory_iterator(folder())) {
    if (is_file(entry)) files.push_back(entry.path().lexically_relative(folder()));
  }
  return files;
}

RemoteFile Snapshot::require(const std::string& file) {
  if (const auto found = describe(file)) return *found;
  throw InputError("{} has no {}, so the repository is broken: use another.", repo_.id, file);
}

bool Snapshot::exists(const std::string& file) { return cached(file) || describe(file); }

bool Snapshot::fetch(const std::string& file) {
  if (cached(file)) return true;
  const auto found = describe(file);
  if (found && !cached(file)) download(*found);
  return found.has_value();
}

std::optional<RemoteFile> Snapshot::describe(const std::string& file) {
  const fs::path absence_mark = below(".no_exist", revision_ + "/" + file);
  if (is_commit(revision_) && is_file(absence_mark)) return std::nullopt;
  if (const auto files = cached_listing(); files && std::ranges::count(*files, file) == 0) return std::nullopt;
  if (remote_ == nullptr) {
    doubtful_.push_back(file);
    return std::nullopt;
  }
  auto found = remote_->describe(revision_, file);
  if (found) {
    revision_ = found->commit;
  } else if (remote_->answered() || (is_commit(revision_) && fs::exists(folder()))) {  // so the commit exists
    write_if_possible(absence_mark, "");
  }
  return found;
}

void Snapshot::download(const RemoteFile& file) {
  const fs::path blob = below("blobs", file.etag);
  const fs::path lock_file = root_.parent_path() / ".locks" / root_.filename() / (file.etag + ".lock");
  make_directories(lock_file.parent_path());
  std::optional<FileLock> lock = FileLock::try_acquire(lock_file);
  if (!lock) {
    log::info("Waiting for another process that is downloading {}", file.name);
    lock = FileLock::acquire(lock_file);
  }
  if (cached(file.name)) return;
  std::error_code error;
  if (std::cmp_not_equal(fs::file_size(blob, error), file.size)) remote_->download(file, blob);

  if (cached(file.name)) return;  // an old link to the blob works again
  const fs::path link = folder() / file.name;
  make_directories(link.parent_path());
  fs::remove(link, error);  // a link whose blob is gone
  fs::create_symlink(blob.lexically_relative(link.parent_path()), link, error);
  if (error) rename_durably(blob, link);  // on a file system without links, snapshots hold the files
}

LocalModel with_snapshot(const Repo& repo, const std::function<void(Snapshot&)>& gather) {
  if (!stays_inside(repo.revision)) {
    throw InputError("{}: '{}' cannot be a revision. Name a branch, a tag or a commit.", repo.id, repo.revision);
  }
  const Settings settings = Settings::from_environment();
  Snapshot cached(settings.cache, repo, nullptr);
  const std::vector<std::string>& doubtful = cached.doubtful();
  const bool has_commit = !cached.commit().empty();
  bool usable = has_commit;
  try {
    if (has_commit) gather(cached);
  } catch (const InputError&) {
    if (settings.offline && doubtful.empty()) throw;
    usable = false;
  }
  if (usable && is_commit(repo.revision) && doubtful.empty()) return {cached.folder(), cached.commit()};
  if (settings.offline && !usable) {
    throw InputError(
        "{} is not {}in the cache at {}{}, and {} forbids downloading. Unset the variable, or run `finetune download` "
        "where "
        "there is a network and copy the cache.",
        repo.id, has_commit ? "whole " : "", settings.cache.string(),
        has_commit ? fmt::format(" (looked for {})", join(doubtful)) : "", *settings.offline);
  }
  if (!settings.offline) {
    Remote remote(with_fresh_login(settings), repo, usable);
    Snapshot snapshot(settings.cache, repo, &remote);
    try {
      gather(snapshot);
      // Last, so that an interrupted download leaves the revision at a commit that is whole.
      snapshot.remember_revision();
      return {snapshot.folder(), snapshot.commit()};
    } catch (const Error& error) {
      if (!usable || remote.answered()) throw;
      log::warning("Using the cached copy of {}, which may be out of date. {}", repo.id, error.what());
    }
  }
  if (!doubtful.empty()) log::note("{}: not in the cache, and taken not to exist: {}.", repo.id, join(doubtful));
  return {cached.folder(), cached.commit()};
}

}  // namespace finetune::hub
