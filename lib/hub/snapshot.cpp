#include "hub/snapshot.h"

#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "hub/cache.h"
#include "hub/login.h"
#include "hub/remote.h"
#include "hub/settings.h"

namespace finetune::hub {
namespace {

void check_name(const Repo& repo, const std::string& file) {
  if (stays_inside(file)) return;
  throw InputError("{} names the file '{}', which would lie outside its folder. Do not use this {}.", repo.id, file,
                   repo.noun());
}

// Takes a file that the cache lacks to be absent, and keeps track of where that was a guess.
class CachedSnapshot : public Snapshot {
 public:
  CachedSnapshot(const Repo& repo, const RepoCache& cache, std::string commit)
      : repo_(repo), cache_(cache), commit_(std::move(commit)) {}

  bool fetch(const std::string& file) override {
    check_name(repo_, file);
    if (cache_.has(commit_, file)) return true;
    if (!cache_.known_absent(commit_, file)) doubtful_.push_back(file);
    return false;
  }

  bool exists(const std::string& file) override { return fetch(file); }

  // A folder of the cache may hold only some of its shards, so its contents are no listing.
  std::vector<std::string> list() override {
    if (auto files = cache_.listing(commit_)) return std::move(*files);
    doubtful_.emplace_back("the list of files");
    throw InputError("{}: the list of files is not in the cache.", repo_.id);
  }

  std::string commit() const override { return commit_; }
  fs::path folder() const override { return cache_.snapshot(commit_); }
  const std::vector<std::string>& doubtful() const { return doubtful_; }

 private:
  const Repo& repo_;
  const RepoCache& cache_;
  std::string commit_;
  std::vector<std::string> doubtful_;
};

class OnlineSnapshot : public Snapshot {
 public:
  OnlineSnapshot(const Repo& repo, const RepoCache& cache, Remote& remote)
      : repo_(repo), cache_(cache), remote_(remote), revision_(repo.revision) {}

  bool fetch(const std::string& file) override {
    if (cached(file)) return true;
    const auto found = describe(file);
    if (found && !cached(file)) download(*found);
    return found.has_value();
  }

  bool exists(const std::string& file) override { return cached(file) || describe(file); }

  std::vector<std::string> list() override {
    if (auto files = is_commit(revision_) ? cache_.listing(revision_) : std::nullopt) return std::move(*files);
    Listing listing = remote_.list(revision_);
    revision_ = listing.commit;
    cache_.remember_listing(revision_, listing.files);
    return std::move(listing.files);
  }

  std::string commit() const override { return revision_; }
  fs::path folder() const override { return cache_.snapshot(revision_); }

 private:
  bool cached(const std::string& file) const {
    check_name(repo_, file);
    return is_commit(revision_) && cache_.has(revision_, file);
  }

  std::optional<RemoteFile> describe(const std::string& file) {
    if (is_commit(revision_) && cache_.known_absent(revision_, file)) return std::nullopt;
    auto found = remote_.describe(revision_, file);
    if (found) {
      revision_ = found->commit;
    } else if (remote_.answered() || (is_commit(revision_) && fs::exists(folder()))) {  // so the commit is real
      cache_.remember_absent(revision_, file);
    }
    return found;
  }

  void download(const RemoteFile& file) {
    const FileLock lock = cache_.lock(file.etag, file.name);
    if (cached(file.name)) return;
    const fs::path blob = cache_.blob(file.etag);
    std::error_code missing;
    if (std::cmp_not_equal(fs::file_size(blob, missing), file.size)) remote_.download(file, blob);
    cache_.link(revision_, file.name, file.etag);
  }

  const Repo& repo_;
  const RepoCache& cache_;
  Remote& remote_;
  std::string revision_;  // the commit, once that is known
};

struct CacheResult {
  bool usable = false;
  std::vector<std::string> doubtful;  // not in the cache, though the hub may have them
  std::optional<Error> failure;
};

CacheResult gather_from_cache(const Repo& repo, const RepoCache& cache, const std::function<void(Snapshot&)>& gather) {
  const auto commit = cache.commit_of(repo.revision);
  if (!commit) return {};
  CachedSnapshot snapshot(repo, cache, *commit);
  try {
    gather(snapshot);
    return {true, snapshot.doubtful()};
  } catch (const InputError& error) {
    return {false, snapshot.doubtful(), error};
  }
}

void note_doubts(const Repo& repo, const CacheResult& cached) {
  if (cached.doubtful.empty()) return;
  log::note("{}: not in the cache, and taken not to exist: {}.", repo.id, join(cached.doubtful));
}

[[noreturn]] void fail_offline(const Repo& repo, const Settings& settings, const CacheResult& cached) {
  if (cached.failure && cached.doubtful.empty()) throw InputError("{}", cached.failure->what());
  throw InputError(
      "{} is not {}in the cache at {}{}, and {} forbids downloading. Unset that, or run `finetune download` where "
      "there "
      "is a network and copy the cache.",
      repo.id, cached.failure ? "whole " : "", settings.cache.string(),
      cached.failure ? fmt::format(" (looked for {})", join(cached.doubtful)) : "", *settings.offline);
}

}  // namespace

void with_snapshot(const Repo& repo, const std::function<void(Snapshot&)>& gather) {
  if (!stays_inside(repo.revision)) {
    throw InputError("{}: '{}' cannot be a revision. Name a branch, a tag or a commit.", repo.id, repo.revision);
  }
  const Settings settings = Settings::from_environment();
  const RepoCache cache(settings.cache, repo);
  const CacheResult cached = gather_from_cache(repo, cache, gather);
  if (cached.usable && is_commit(repo.revision) && cached.doubtful.empty()) return;
  if (settings.offline) {
    if (!cached.usable) fail_offline(repo, settings, cached);
    note_doubts(repo, cached);
    return;
  }

  Remote remote(with_fresh_login(settings), repo, cached.usable);
  OnlineSnapshot snapshot(repo, cache, remote);
  try {
    gather(snapshot);
  } catch (const Error& error) {
    if (!cached.usable || remote.answered()) throw;
    log::warning("Using the cached copy of {}, which may be out of date. {}", repo.id, error.what());
    note_doubts(repo, cached);
    return;
  }
  // Last, so that an interrupted update leaves the revision at a commit that is whole.
  cache.remember_revision(repo.revision, snapshot.commit());
}

}  // namespace finetune::hub
